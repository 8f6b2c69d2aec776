"""A folder of images changes at random while someone extracts, clusters, edits and restarts."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import sslnb

K = 3


class Counting(nn.Conv2d):
    "Counts the images that are extracted."

    images = 0

    def __init__(self):
        super().__init__(3, 6, 3)

    def forward(self, x):
        Counting.images += len(x) * torch.is_inference_mode_enabled()
        return super().forward(x)


def extract(data, **settings):
    return sslnb.extract_features(Counting, data, image_size=8, precision="fp32", device="cpu", **settings)


@dataclass
class Photo:
    "What the test knows of a file, without asking sslnb. Copies have the same `picture`."

    picture: int
    is_excluded: bool = False
    cluster: int | None = None


class Project:
    "Each method is something that a user does. All files have one size, and freed names are soon used again."

    def __init__(self, seed):
        self.random, self.photos, self.pictures = np.random.default_rng(seed), {}, 0
        self.with_rows, self.names, self.merged, self.twins = set(), {}, list(range(K)), set()
        for _ in range(24):
            self.add()
        self.look()

    def pick(self, among=None):
        among = sorted(self.photos if among is None else among)
        return among[self.random.integers(len(among))]

    def pick_single(self):
        return self.pick(name for name, photo in self.photos.items() if photo.picture not in self.twins)

    def free_name(self, folder=None):
        folders = [folder] if folder else ["photos/a", "photos/b", "photos/b/deep"]
        name = self.pick({f"{each}/{number}.bmp" for each in folders for number in range(30)} - self.photos.keys())
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        return name

    def draw(self, name):
        self.pictures += 1
        colour = 170 * np.eye(3)[self.pictures % K]
        Image.fromarray((colour + self.random.integers(80, size=(8, 8, 3))).astype(np.uint8)).save(name)
        self.photos[name] = Photo(self.pictures)

    def add(self):
        self.draw(self.free_name())

    def paint_over(self):
        name = self.pick_single()
        before = Path(name).stat()
        self.draw(name)
        os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))

    def delete(self):
        name = self.pick_single()
        Path(name).unlink()
        del self.photos[name]

    def rename(self, folder=True):
        name = self.pick_single()
        new = self.free_name(str(Path(name).parent) if folder else None)
        Path(name).rename(new)
        self.photos[new] = self.photos.pop(name)

    def move(self):
        self.rename(folder=False)

    def swap_names(self):
        one, other = self.pick_single(), self.pick_single()
        contents = Path(one).read_bytes(), Path(other).read_bytes()
        Path(one).write_bytes(contents[1]), Path(other).write_bytes(contents[0])
        self.photos[one], self.photos[other] = self.photos[other], self.photos[one]

    def copy_and_exclude_the_copy(self):
        name, new = self.pick_single(), self.free_name()
        if not self.photos[name].is_excluded:
            shutil.copy(name, new)
            self.photos[new] = Photo(self.photos[name].picture)
            self.twins.add(self.photos[name].picture)
            self.toggle(new)

    def move_the_project(self):
        here = Path.cwd()
        os.chdir(here.rename(here.with_name(f"{here.name}x")))
        assert all(Path(path).is_relative_to(Path.cwd()) for path in sslnb.Features("features").paths)

    def clear_the_cache(self):
        sslnb.clear_cache()

    def toggle(self, name=None):
        name, explorer = name or self.pick(), self.look()
        photo = self.photos[name]
        (explorer.restore if photo.is_excluded else explorer.exclude)([self.listed.index(name)])
        photo.is_excluded = not photo.is_excluded

    def toggle_and_undo(self):
        name = self.pick()
        self.toggle(name)
        self.look().undo()
        self.photos[name].is_excluded = not self.photos[name].is_excluded

    def name_a_cluster(self):
        explorer, cluster = self.look(is_about_clusters=True), int(self.random.integers(K))
        self.names[self.merged[cluster]] = f"name {self.random.integers(1000)}"
        explorer.rename(cluster, self.names[self.merged[cluster]])
        self.note_clusters(explorer)

    def merge(self):
        if self.names.keys() >= {0, 1} and self.merged[1] == 1:
            self.look(is_about_clusters=True).merge(1, into=0)
            self.merged[1] = 0
            del self.names[1]

    def note_clusters(self, explorer):
        for name, cluster in zip(self.listed, explorer.clusters.assignments.tolist(), strict=True):
            assert self.photos[name].cluster in (None, cluster)
            self.photos[name].cluster = cluster

    def look(self, is_about_clusters=False):
        "Extract again, open one of several results in a new explorer, and check all that it shows."
        Counting.images, pictures = 0, [photo.picture for photo in self.photos.values()]
        features = extract("photos", out="features")
        new = [picture for picture in pictures if picture not in self.with_rows]
        assert len(set(new)) <= Counting.images <= len(new) + len(self.twins)
        self.with_rows, fresh = set(pictures), extract("photos")
        np.testing.assert_allclose(features.array, fresh.array, atol=1e-6)
        assert features.table.equals(fresh.table)
        self.listed = [os.path.relpath(path) for path in features.paths]
        assert sorted(self.listed) == sorted(self.photos)

        way = self.random.integers(3 if is_about_clusters else 4)
        if way == 0 and self.names:
            explorer = sslnb.explore("features")
        elif way == 3:
            explorer = sslnb.explore(sslnb.kmeans(extract("photos", seed=1), 2))  # another model's, never saved
        else:
            explorer = sslnb.explore(sslnb.kmeans(features, K, out="clusters" if way == 1 else None))
        assert {self.listed[row] for row in explorer.excluded.rows} == {
            name for name, photo in self.photos.items() if photo.is_excluded
        }
        assert explorer.names == ({} if way == 3 else self.names)
        if self.names and way != 3:
            self.note_clusters(explorer)
            assert explorer.groups.merged.tolist() == self.merged
            kinds = {(photo.picture % K, photo.cluster) for photo in self.photos.values()}
            assert len(kinds) == len({kind for kind, _ in kinds})  # a new image is with those of its colour
        return explorer


STEPS = ["add", "add", "paint_over", "delete", "rename", "move", "swap_names", "copy_and_exclude_the_copy"]
STEPS += ["toggle", "toggle", "toggle_and_undo", "name_a_cluster", "merge", "look"]
STEPS += ["move_the_project", "clear_the_cache"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SSLNB_SEEDS", 2))))
def test_features_stay_right_and_edits_stay_with_their_images(seed, tmp_path, monkeypatch):
    if seed % 2:  # Otherwise every file is too fresh for its times to be trusted.
        monkeypatch.setattr("sslnb.data.storage._TICK_NS", 20_000_000)
    monkeypatch.setenv("SSLNB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    project = Project(seed)
    for step in [*project.random.permutation(STEPS * 3), "look"]:
        if step == "move_the_project":
            project.look()
        getattr(project, step)()
