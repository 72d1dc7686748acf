"""All that each release had is still there. Its lists, in `tests/release-*`, never change."""

import json
import re
import shutil

import httpx
import pytest
from conftest import BINARY, ROOT, TENT, run

each_release = pytest.mark.parametrize("release", ["release-0.1", "release-0.2"])


def flags(*command):
    """Each command's path, alone and with each of its flags."""
    text = run(BINARY, *command, "--help")
    yield " ".join(["recogem", *command])
    for spellings in re.findall(r"^ {2,6}(-\w)?(?:, )?(--[\w-]+)?", text, re.M):
        yield from (" ".join(["recogem", *command, flag]) for flag in spellings if flag)
    listed = re.search(r"^Commands:\n(.*?)\n\n", text, re.M | re.S)
    for name in re.findall(r"^  ([\w-]+)", listed[1] if listed else "", re.M):
        if name != "help":
            yield from flags(*command, name)


def keys(schema, root, path=""):
    """The path of every property that a JSON Schema names."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield from keys(root["definitions"][schema["$ref"].rsplit("/")[-1]], root, path)
    for choice in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from keys(choice, root, path)
    yield from keys(schema.get("additionalProperties"), root, f"{path}*.")
    for name, inner in schema.get("properties", {}).items():
        yield path + name
        yield from keys(inner, root, f"{path}{name}.")


def schema_keys(file):
    schema = json.loads((ROOT / file).read_text())
    return keys(schema, schema)


def metrics(server):
    server.recommend(history=TENT)
    return re.findall(r"^# TYPE (.*)$", httpx.get(f"{server.url}/metrics").text, re.M)


SURFACES = {
    "flags": lambda serve: flags(),
    "metrics": lambda serve: metrics(serve()),
    "policy": lambda serve: schema_keys("docs/policy.schema.json"),
    "values": lambda serve: schema_keys("charts/recogem/values.schema.json"),
}


@each_release
@pytest.mark.parametrize("surface", SURFACES)
def test_no_name_is_gone(release, surface, serve):
    old = set((ROOT / "tests" / release / f"{surface}.txt").read_text().splitlines())
    assert old and old - set(SURFACES[surface](serve)) == set()


@each_release
def test_the_api_breaks_no_client(release, tmp_path):
    path = "recogem/v1/recommender.proto"
    (tmp_path / path).parent.mkdir(parents=True)
    shutil.copy(ROOT / "tests" / release / "recommender.proto", tmp_path / path)
    run("buf", "breaking", ROOT / "server/api/proto", "--against", tmp_path)
