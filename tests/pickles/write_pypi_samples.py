"""Have PyPI's tensordict write `samples/pypi-VERSION.zip`, in any release since 0.6.

    PYTHONPATH=FOLDER_WITH_IT python tests/pickles/write_pypi_samples.py

A sample is kept only if that release reads it back. `expected.json` says what it then saw.
"""

import io
import json
import pickle
import sys
import warnings
import zipfile
from pathlib import Path

import torch

HERE = Path(__file__).parent


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


FORMS = {
    "pickle": (pickle.dumps, pickle.loads),
    "pt": (saved, lambda data: torch.load(io.BytesIO(data), weights_only=False)),
    "safe": (saved, lambda data: torch.load(io.BytesIO(data), weights_only=True)),
}


def main():
    warnings.simplefilter("ignore")
    import tensordict

    sys.path.insert(0, str(HERE.parent.parent))
    from tests.pickles import pypi_things

    samples, expected = {}, {}
    for name, make in pypi_things.THINGS.items():
        for form, (dump, load) in FORMS.items():
            try:
                data = dump(make())
                expected[f"{name}.{form}"] = pypi_things.seen(load(data))
            except Exception as error:
                print(f"Left out {name}.{form}: {type(error).__name__}")
            else:
                samples[f"{name}.{form}"] = data
    for name, make in pypi_things.STATEFUL.items():
        samples[f"{name}.state"] = saved(make(1).state_dict())
    archive_path = HERE / "samples" / f"pypi-{tensordict.__version__}.zip"
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file, content in {**samples, "expected.json": json.dumps(expected)}.items():
            archive.writestr(file, content)


if __name__ == "__main__":
    main()
