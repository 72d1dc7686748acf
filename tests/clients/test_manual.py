"""The manual's links lead somewhere, its commands run, and its examples are valid."""

import json
import re
from pathlib import Path

import pytest
import trustme
import yaml
from conftest import BINARY, ROOT, run
from test_compatibility import flags

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("d*/*.md")]
CHART = ROOT / "charts/recogem"


def blocks(page, language):
    text = (ROOT / f"docs/{page}.md").read_text().replace("\\\n", "")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


def test_commands_have_their_flags():
    known, used = set(flags()), set()
    for page in PAGES:
        text = page.read_text().replace("\\\n", "")
        for command, rest in re.findall(
            r"(?:^|`)(recogem (?:rollout )?[a-z]+) ([^`#|\n]*)", text, re.M
        ):
            used |= {f"{command} {flag}" for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", rest)}
    assert len(used) > 30 and used - known == set()


@pytest.mark.parametrize("page", ["architecture", "contributing"])
def test_a_contributor_is_sent_to_files_that_exist(page):
    def expanded(path):
        """As a shell expands `prefix.{rs,cu}`."""
        start, choices, end = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", path).groups("")
        return [start + choice + end for choice in choices.split(",")]

    quoted = re.findall(r"`([\w./{},-]+)`", (ROOT / f"docs/{page}.md").read_text())
    paths = [path.rstrip("/") for text in quoted for path in expanded(text)]
    paths = [path for path in paths if re.search(r"/|\w\.(rs|cuh?|py|proto)$", path)]
    # A page may leave out a path's first folders.
    files = "".join(f"/{file}/\n" for file in run("git", "-C", ROOT, "ls-files").splitlines())
    assert len(paths) > 30 and [path for path in paths if f"/{path}/" not in files] == []


# What the README leaves behind, which later pages build on.
BUILT = (
    "recogem build demo/v1 --catalog demo/catalog.json --policy demo/policy.yaml"
    " --store ./store --version v1"
)
SERVED = f"""{BUILT}
recogem serve --store ./store --version v1 &
curl -sS --retry 5 --retry-connrefused localhost:8080/readyz"""
# The reader's own files, for the pages that name some.
CHANGES = f"""{BUILT} --channel prod
printf 'item_id,sid\\nnew,<a_0><b_0><c_0>\\n' > changed.csv"""
TEST_SET = f"""echo '{{beam: 64, profiles: {{lite: {{beam: 16}}}}}}' > wide.yaml
{BUILT.replace("demo/policy.yaml", "wide.yaml")}
recogem build demo/v2 --from v1 --store ./store --version v2
echo '{{"u1": ["camping/pro-tent", "camping/pro-stove"]}}' > interactions.json"""
# What is typed in place of some of a page's words.
TYPED = {
    "evaluation": {"…": "--store ./store --version v1 --sequences interactions.json"},
    "kubernetes": {
        "CHECKPOINT": "demo/v1",
        "NEXT": "demo/v2",
        "CATALOG": "demo/catalog.json",
        "POLICY": "demo/policy.yaml",
        "s3://models/feed": "./store",
    },
    "operations": {"recogem bench": "recogem bench --ramp 100ms --duration 300ms"},
    "publishing": {"recogem build …": BUILT},
}
# What follows a page's commands, to show their effect.
AFTER = {
    "first-model": "timeout 60 sh -c 'until curl -s localhost:8080/v1/version | grep winter;"
    " do sleep 0.1; done'"
}
# A command with one of these needs a bucket, a GPU or other files of the reader's.
OF_THE_READER = re.compile(r"…|s3://|\.ckpt|--device cuda|repair .*--version")
ON_A_CLUSTER = re.compile(r"^(docker|helm|kubectl|recogem rollout) ")
MANIFEST = re.compile(r"<<END\n(.*?)^END\n", re.M | re.S)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Runs a script in a folder that has the demo's files, and returns all that it printed."""
    (tmp_path / "demo").symlink_to(ROOT / "demo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(BINARY).parent), prepend=":")
    monkeypatch.setenv("no_proxy", "localhost")
    stop_servers = "trap 'jobs -p | xargs -r kill; wait' EXIT"
    return lambda script: run("bash", "-ec", f"exec 2>&1; {stop_servers}\n{script}")


# For each page, what runs before its commands, and something that they must print.
FOLLOWED = {
    "first-model": ("", '"version":"shop"'),
    "kubernetes": ("", "v42"),
    "building": ("", "max batch"),
    "catalogs": (CHANGES, "193 items, 191 available"),
    "evaluation": (TEST_SET, "lite"),
    "publishing": ("", "v4"),
    "batches": (BUILT, "answers.parquet"),
    "api": (SERVED, '"sids":[['),
    "clients": (SERVED, '"items"'),
    "operations": (SERVED, '"first_failure": null'),
}


@pytest.mark.parametrize("page", FOLLOWED)
def test_a_pages_commands_run(page, shell):
    before, shows = FOLLOWED[page]
    text = MANIFEST.sub("\n", "".join(blocks(page, "sh")))
    for shown, typed in TYPED.get(page, {}).items():
        text = text.replace(shown, typed)
    lines = [line for line in text.splitlines() if not ON_A_CLUSTER.search(line)]
    commands = [line for line in lines if not OF_THE_READER.search(line)]
    printed = shell("\n".join([before, *commands, AFTER.get(page, "ls")]))
    # curl retries while a server starts, and prints each refusal.
    refusals = set(re.findall(r'"code":"(\w+)"', printed)) - {"UNAVAILABLE"}
    assert shows in printed and not refusals, printed


def test_the_server_of_the_serving_page_asks_for_tls_and_a_token(shell):
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path("ca.crt")
    issued.cert_chain_pems[0].write_to_path("tls.crt")
    issued.private_key_pem.write_to_path("tls.key")
    plain, secured, ask = "".join(blocks("serving", "sh")).splitlines()
    plain = plain.replace("s3://models/feed", "./store").replace("0.0.0.0", "127.0.0.1")
    serve = secured.replace("recogem serve …", plain)
    ask = ask.replace("//feed:", "//localhost:") + " --cacert ca.crt --retry 5 --retry-connrefused"
    start = f"{BUILT} --channel prod\necho secret > tokens\n{serve} &"
    printed = shell(f"{start}\nfor TOKEN in secret other; do {ask}; done")
    assert re.search(r'"items":\[\{"id":"camping/.*"UNAUTHENTICATED"', printed, re.S), printed


def test_the_policies_build_and_the_requests_are_answered(shell, serve, tmp_path):
    files = "demo/v1 --catalog demo/catalog.csv --columns all --policy policy.yaml"
    for number, policy in enumerate(blocks("policies", "yaml")):
        Path("policy.yaml").write_text(policy)
        shell(f"recogem build {files} --store ./store --version p{number}")
    server = serve(store=tmp_path / "store", version="p0")
    examples = map(json.loads, blocks("api", "json"))
    # The others are a response, and a request to a model with more fields than the demo's.
    requests = [request for request in examples if {"history", "filter"} & set(request)]
    assert len(requests) >= 4
    for request in requests:
        response = server.recommend(**request)
        assert response["items"] and not response["unknown_items"], request


def test_the_triton_example_runs(serve):
    [code] = [code for code in blocks("clients", "python") if "tritonclient" in code]
    names = {}
    exec(code.replace("localhost:50051", serve().grpc), names)
    assert names["result"].as_numpy("id")[1, 0].startswith(b"fishing/")


def unknown_fields(value, schema, path):
    """The fields that the API server would refuse. The rest is checked on the cluster."""
    if isinstance(value, list):
        for item in value:
            yield from unknown_fields(item, schema["items"], path)
    elif isinstance(value, dict) and not schema.get("x-kubernetes-preserve-unknown-fields"):
        for key, inner in value.items():
            if known := schema.get("properties", {}).get(key, schema.get("additionalProperties")):
                yield from unknown_fields(inner, known, f"{path}.{key}")
            else:
                yield f"{path}.{key}"


@pytest.mark.parametrize("page", ["kubernetes", "rollouts", "monitoring"])
def test_specs_have_only_the_resources_fields(page):
    [version] = yaml.safe_load((CHART / "files/grdeployment.yaml").read_text())["spec"]["versions"]
    schema = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    specs = [yaml.safe_load(text) for text in blocks(page, "yaml")]
    for manifest in map(yaml.safe_load, MANIFEST.findall("".join(blocks(page, "sh")))):
        assert manifest["apiVersion"].endswith(f"/{version['name']}")
        specs.append(manifest["spec"])
    assert specs and list(unknown_fields(specs, {"items": schema}, "spec")) == []


def test_helm_sets_the_charts_values_and_gets_the_image_that_was_pushed():
    commands = "".join(blocks("kubernetes", "sh") + blocks("monitoring", "sh"))
    values = yaml.safe_load((CHART / "values.yaml").read_text())
    settings = re.findall(r"(\w+)\.(\w+)=", " ".join(re.findall(r"--set (\S+)", commands)))
    assert settings and [(group, key) for group, key in settings if key not in values[group]] == []
    tag = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert re.findall(r"REGISTRY/recogem:(\S+)", commands) == [tag, tag]
