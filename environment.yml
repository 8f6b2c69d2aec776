# conda env create -f environment.yml && conda activate sslnb
name: sslnb
channels:
  - conda-forge
  - nodefaults
# The same list as in pyproject.toml, so that pip has nothing to add but sslnb.
dependencies:
  - python>=3.11
  - anywidget>=0.9
  - cloudpickle>=3
  - filelock>=3.13
  - huggingface_hub>=0.25
  - imagecodecs>=2024.6.1
  - ipykernel>=6.29
  - ipython>=8
  - ipywidgets>=8
  - joblib>=1.4
  - jupyterlab>=4
  - matplotlib-base>=3.8.4
  - numpy>=2
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=11
  - platformdirs>=4
  - psutil>=6
  - pyarrow>=17
  - pydantic>=2.9
  - pytorch>=2.9
  - pyyaml>=6
  - safetensors>=0.4
  - scikit-learn>=1.5
  - scipy>=1.13
  - tifffile>=2024.8.30
  - timm>=1.0.21
  - torchvision>=0.24
  - tqdm>=4.66
  - pip
  - pip:
      - --editable .
