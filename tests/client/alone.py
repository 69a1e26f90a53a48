"""Install the client by itself and tour it outside the checkout: `python -m tests.client.alone`.

Once from the last commit's git URL with the lowest versions that it allows, and once from a wheel with the newest.
It needs a package index, so it is no part of the test suite.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.servers import Server, clean_environment

ROOT = Path(__file__).parents[2]


def main():
    with tempfile.TemporaryDirectory() as folder, Server("memory") as server:
        environment = clean_environment(TDSERVE_URL=server.url, PYTHONPATH="")

        def run(*command):
            subprocess.run(command, cwd=folder, env=environment, check=True)

        def tour(name, *requirements):
            run(sys.executable, "-m", "venv", name)
            run(f"{name}/bin/pip", "install", "--quiet", "--no-compile", *requirements)
            run(f"{name}/bin/python", "-W", "error::DeprecationWarning:tdserve_client", "tour.py", name)
            print(f"The client works alone, with the {name} versions.")

        shutil.copy(Path(__file__).with_name("tour.py"), folder)
        url = f"git+{ROOT.as_uri()}#subdirectory=clients"
        tour("lowest", url, "gymnasium", "--constraint", ROOT / "clients" / "floors.txt")
        run("lowest/bin/pip", "wheel", "--quiet", "--no-deps", ROOT / "clients")
        tour("newest", f"{next(Path(folder).glob('*.whl'))}[gym]")


if __name__ == "__main__":
    main()
