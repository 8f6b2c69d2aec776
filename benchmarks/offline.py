"""Take the GPU benchmarks to a machine that has no network.

    python benchmarks/offline.py pack DATA PACK [--python 3.12]     here, with sslnb's development environment
    python benchmarks/offline.py run PACK [suite.py's options]      there, in a copy of the repository

That machine needs torch, torchvision, timm, numpy, scikit-learn, pandas, pyarrow and pytest. PACK holds wheels for
everything else that the benchmarks import, CIFAR-10, and 200 of the photographs. `run` unpacks them into a temporary
folder and installs nothing. This file uses only the standard library.
"""

import argparse
import configparser
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# The other imports of sslnb's jobs, such as Pillow, PyYAML, joblib and tqdm, come with the eight packages above.
WHEELS = [
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("cloudpickle", "platformdirs", "psutil", "tifffile"),
    *("pytest-xdist", "execnet", "hypothesis", "sortedcontainers"),
    *("lightly", "lightning-utilities"),
]
PHOTOS = {"train": 160, "test": 40}
LIMIT_MB = 60


def download_wheels(folder, python, machine):
    "The versions that are installed here, built for the other machine."
    platforms = [f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", "_2_17", "_2_28")]
    pins = [f"{name}=={metadata.version(name)}" for name in WHEELS]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *platforms, *pins], check=True)


def pack_images(data, archive):
    "All of CIFAR-10 and evenly spaced photographs. xz halves small JPEGs, whose headers are all alike."
    files = sorted((data / "cifar10").glob("*/*/*")) + sorted((data / "flowers").glob("LICENSE*"))
    for split, count in PHOTOS.items():
        photos = sorted((data / "flowers" / split).glob("*/*"))
        files += dict.fromkeys(photos[place * len(photos) // count] for place in range(count))
    with tarfile.open(archive, "w:xz", preset=3) as tar:
        for file in files:
            member = tarfile.TarInfo(str(file.relative_to(data)))
            member.size = file.stat().st_size
            with file.open("rb") as content:
                tar.addfile(member, content)


def pack(args):
    for name in ("cifar10", "flowers"):
        for split in PHOTOS:
            if not any((args.data / name / split).glob("*/*")):
                sys.exit(f"There are no class folders with images in {args.data / name / split}.")
    wheels = args.pack / "wheels"
    wheels.mkdir(parents=True, exist_ok=True)
    for earlier in wheels.glob("*.whl"):
        earlier.unlink()
    download_wheels(wheels, args.python, args.machine)
    pack_images(args.data, args.pack / "images.tar.xz")
    megabytes = sum(file.stat().st_size for file in args.pack.rglob("*") if file.is_file()) / 1e6
    print(f"{args.pack} holds {megabytes:.1f} MB, for Python {args.python} on {args.machine}.")
    if megabytes > LIMIT_MB:
        sys.exit(f"That is over {LIMIT_MB} MB. Use smaller photographs.")


def unpack_wheels(wheels, site):
    "Make the wheels and this checkout importable from `site`, as an installation would."
    tag = f"cp{sys.version_info.major}{sys.version_info.minor}"
    for wheel in wheels.glob("*.whl"):
        if not any(part in wheel.name for part in ("-none-any", "-abi3-", f"-{tag}-")):
            sys.exit(f"{wheel.name} is for another Python. Pack again with --python {tag[2]}.{tag[3:]}.")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    settings = configparser.ConfigParser()
    settings.read(ROOT / "settings.ini")
    version = settings["DEFAULT"]["version"]
    (site / f"sslnb-{version}.dist-info").mkdir()
    (site / f"sslnb-{version}.dist-info/METADATA").write_text(f"Name: sslnb\nVersion: {version}\n")


def run(args, options):
    if not (args.pack / "images.tar.xz").exists():
        sys.exit(f"{args.pack} is not a pack. Make one where there is a network: make bench-pack DATA=folder")
    with tempfile.TemporaryDirectory(prefix="sslnb-bench-") as scratch:
        site, data = Path(scratch, "site"), Path(scratch, "data")
        unpack_wheels(args.pack / "wheels", site)
        data.mkdir()
        subprocess.run(["tar", "-xf", args.pack / "images.tar.xz", "-C", data], check=True)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])}
        environment["SSLNB_CACHE"] = str(Path(scratch, "cache"))
        command = [sys.executable, ROOT / "benchmarks/suite.py", "gpu", data, *options]
        sys.exit(subprocess.run(command, env=environment).returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    packing = commands.add_parser("pack")
    packing.add_argument("data", type=Path)
    packing.add_argument("pack", type=Path)
    packing.add_argument("--python", default="3.12", help="the other machine's version")
    packing.add_argument("--machine", default="x86_64", help="its processor, as `uname -m` names it")
    commands.add_parser("run").add_argument("pack", type=Path)
    args, options = parser.parse_known_args()
    if args.command == "run":
        run(args, options)
    elif options:
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    else:
        pack(args)


if __name__ == "__main__":
    main()
