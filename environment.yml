# conda env create -f environment.yml && conda activate sslnb
name: sslnb
channels:
  - conda-forge
dependencies:
  - python>=3.11
  - pip
  - pytorch>=2.9
  - torchvision>=0.24
  - numpy>=2
  - scikit-learn>=1.5
  - matplotlib-base>=3.8
  - jupyterlab>=4
  - ipywidgets>=8
  - papermill>=2.6
  # sslnb itself, and the smaller libraries that pyproject.toml lists.
  - pip:
      - --editable .
