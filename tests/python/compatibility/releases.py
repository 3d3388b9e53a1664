"""Builds the released commits, once, under ~/.cache/gpuferry/releases. As a program, it builds them all.

A release's own crates are compiled without optimisation, against the checkout's compiled dependencies.
"""

import fcntl
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpuferry/releases")
COMMITS = re.findall(r"^[^#\s]+", (HERE / "released-commits.txt").read_text(), re.M)
PROFILE_TABLE = re.compile(r"^\[profile\..*?(?=^\[|\Z)", re.M | re.S)


def output_of(*command: object, cwd: Path = ROOT, **variables: str) -> str:
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{' '.join(words)}` failed in {cwd}:\n{done.stderr[-4000:]}")
    return done.stdout


def workspace(folder: Path) -> Any:
    return json.loads(output_of("cargo", "metadata", "--no-deps", "--format-version=1", cwd=folder))


def write_api(source: Path, folder: Path, **variables: str) -> None:
    """Writes rustdoc's JSON for each library crate of a workspace."""
    variables |= {"RUSTDOC": str(HERE / "rustdoc-json"), "API_FOLDER": str(folder)}
    output_of("cargo", "test", "--workspace", "--doc", cwd=source, **variables)


def require_commit(commit: str, checkout: Path) -> None:
    def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        variables = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        return subprocess.run(["git", *arguments], cwd=checkout, env=variables, capture_output=True)

    def is_present() -> bool:
        return git("cat-file", "-e", f"{commit}^{{commit}}").returncode == 0

    if not is_present() and git("rev-parse", "--is-shallow-repository").stdout == b"true\n":
        git("fetch", "--depth=1", "origin", commit)
    if not is_present():
        raise RuntimeError(
            f"{checkout} does not have the released commit {commit}; "
            "run `git fetch --unshallow`, or run the tests in a full clone"
        )


def manifest_of_features(packages: list[Any]) -> str:
    """The manifest of an empty crate that depends on all that the packages do, with the same features."""
    tables: dict[str, list[Any]] = {}
    for dependency in (it for package in packages for it in package["dependencies"] if it["source"]):
        table = "build-dependencies" if dependency["kind"] == "build" else "dependencies"
        tables.setdefault(f"{table}.{dependency['name']}", []).append(dependency)
    text = '[package]\nname = "features"\nedition = "2024"\n[lib]\npath = "lib.rs"\n'
    for table, uses in tables.items():
        # PyO3 builds for the oldest Python that any crate names, and a release may need a newer one.
        features = {name for use in uses for name in use["features"] if not name.startswith("abi3-py")}
        defaults = any(use["uses_default_features"] for use in uses)
        text += f'[{table}]\nversion = "{uses[0]["req"]}"\nfeatures = {json.dumps(sorted(features))}\n'
        text += f"default-features = {json.dumps(defaults)}\n"
    return text


def edit(file: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, file.read_text(), count=1, flags=re.M)
    if not count:
        raise RuntimeError(f"nothing in {file} matches {pattern}; adapt {__file__} to this release")
    file.write_text(text)


class Release:
    def __init__(self, commit: str) -> None:
        self.commit, self.name = commit, commit[:7]
        self.folder = CACHE / self.name
        self.source, self.api = self.folder / "source", self.folder / "api"
        self.program = self.folder / "gpuferry"
        # With this as PYTHONPATH, `import gpuferry` gives the release's package.
        self.python_path = self.source / "client/python"

    def build_once(self) -> None:
        require_commit(self.commit, ROOT)
        CACHE.mkdir(parents=True, exist_ok=True)
        # rustdoc's format depends on the compiler's version.
        stamp, recipe = self.folder / "built", output_of("rustc", "--version") + Path(__file__).read_text()
        with open(CACHE / f"{self.name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not stamp.exists() or stamp.read_text() != recipe:
                self.unpack()
                self.build()
                stamp.write_text(recipe)

    def unpack(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.source.mkdir(parents=True)
        output_of("git", "archive", "--output", self.folder / "source.tar", self.commit)
        output_of("tar", "-xf", "../source.tar", cwd=self.source)

    def build(self) -> None:
        checkout, manifest = workspace(ROOT), self.source / "Cargo.toml"
        # cargo names its files after these. Without the changes, they would replace the checkout's.
        edit(manifest, r'^version = "(.*)"', rf'version = "\1-released.x{self.name}"')
        edit(self.python_path / "Cargo.toml", '^name = "_native"', f'name = "_native_{self.name}"')
        edit(manifest, r"^members = \[[^]]*\]", 'members = ["client/python", "features"]')

        # cargo reuses a dependency only if its version, its features and its profile are all the same.
        shutil.copy(ROOT / "Cargo.lock", self.source)
        (self.source / "features").mkdir()
        (self.source / "features/lib.rs").touch()
        (self.source / "features/Cargo.toml").write_text(manifest_of_features(checkout["packages"]))
        profiles = PROFILE_TABLE.findall((ROOT / "Cargo.toml").read_text())
        for package in workspace(self.source)["packages"]:
            settings = "opt-level = 0\ndebug = false\nincremental = false\n"
            profiles.append(f"[profile.dev.package.{package['name']}]\n{settings}")
        manifest.write_text("\n".join([PROFILE_TABLE.sub("", manifest.read_text()), *profiles]))

        target = self.folder / "target"
        folders = {"CARGO_BUILD_BUILD_DIR": checkout["build_directory"], "CARGO_TARGET_DIR": str(target)}
        output_of("cargo", "build", "--workspace", cwd=self.source, **folders)
        write_api(self.source, self.api, **folders)
        (self.api / "features.json").unlink()
        shutil.copy(target / "debug/gpuferry", self.program)
        shutil.copy(
            target / f"debug/lib_native_{self.name}.so", self.python_path / "gpuferry/_native.abi3.so"
        )
        shutil.rmtree(target)


if __name__ == "__main__":
    for commit in COMMITS:
        Release(commit).build_once()
