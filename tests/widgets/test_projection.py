"""The explorer's map, laid out on the CPU and on a GPU."""

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

import sslnb
from sslnb.data.sources import sample_folder
from sslnb.widgets.explorer.projection import lay_out


@pytest.mark.parametrize("fitted", [600, 200, pytest.param(200, marks=pytest.mark.gpu, id="gpu")])
def test_the_map_keeps_neighbours_together_better_than_pca(fitted):
    images = sslnb.open_images(sample_folder(), limit=600)
    array = np.stack([images.read(row)[..., 0].ravel() for row in range(600)]).astype(np.float32)
    array /= np.linalg.norm(array, axis=1, keepdims=True)

    def neighbours(points):
        return NearestNeighbors(n_neighbors=10).fit(points).kneighbors_graph()

    def kept(places):
        return neighbours(array).multiply(neighbours(places.astype(float))).sum() / 6000

    centred = array - array.mean(0)
    flat = centred @ np.linalg.svd(centred, full_matrices=False)[2][:2].T
    assert kept(lay_out(array, fitted)) > 1.25 * kept(flat)
