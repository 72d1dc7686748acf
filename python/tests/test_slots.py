"""A request with slots gives the model the token IDs that transformers gives for the whole text.

Each request is sent twice: with its slots, and as transformers' IDs. A batch holds one request, so
the same IDs give exactly the same scores.
"""

import json
import random
import re
import shutil

import pytest
import yaml
from agreement import assert_agrees
from binary import DEVICE, ROOT, run
from prompted import BEAM, CATALOG, SIDS, TOKENIZERS, Checkpoint, chat_template, text
from token_models import prompted
from tokenizers import Tokenizer

import recogem

ACTIONS = {"click": "<click>", "buy": "<buy>", "save": " saved ", "none": ""}
SLOTS = {
    "query": {"kind": "text", "max": 60},
    "note": {"kind": "text", "max": 60, "default": "the shoes"},
    "title": {"kind": "text", "max": 60},
    "bucket": {"kind": "token", "tokens": "<user_{code}>"},
    "action": {"kind": "choice", "values": ACTIONS},
    "liked": {"kind": "items", "max": 2, "item": "{title}{sid}", "separator": " <sep> "},
}
LISTS = {"item": "{action}<|sid_begin|>{sid}<|sid_end|>", "separator": ", ", "max_history": 3}
PROMPTS = {
    "default": "{query}{bucket} likes {liked}; bought {history}. query: {query}{note}\nnext:",
    "search": "the{note}s <sep> {query}",
    "tight": "{liked}{query}{history}{note}<|sid_begin|>",
}
MESSAGES = {
    "default": [
        {"role": "system", "content": "{note}"},
        {"role": "user", "content": "{query} {bucket} likes {liked}; bought {history}"},
    ],
    "reasoned": [
        {"role": "user", "content": "{history}\n{query}"},
        {"role": "assistant", "content": "<think>\n{note}\n</think>\n<|sid_begin|>"},
    ],
    "open": [
        {"role": "user", "content": "bought {history}"},
        {"role": "assistant", "content": "next: {query}"},
    ],
}


def policy(key, prompts):
    profiles = {name: {key: prompt} for name, prompt in prompts.items() if name != "default"}
    return {"slots": SLOTS, key: prompts["default"], "profiles": profiles} | LISTS


def draw(rng, profile, prompt):
    """A request, and the text of each placeholder for it."""
    history, liked = (rng.choices([*"012345", "gone"], k=rng.randrange(6)) for _ in range(2))
    values = {
        "query": text(rng),
        "note": text(rng),
        "bucket": rng.randrange(5),
        "liked": liked,
        "title": [text(rng) for _ in liked],
        "action": rng.choices(list(ACTIONS), k=len(history)),
    }
    if rng.random() < 0.2:
        del values["note"]

    def events(items, beside):
        return [(one, "".join(CATALOG[i])) for i, one in zip(items, beside) if i in CATALOG]

    seen = events(history, values["action"])[-3:]
    texts = {
        "query": values["query"],
        "note": values.get("note", "the shoes"),
        "bucket": f"<user_{values['bucket']}>",
        "history": ", ".join(f"{ACTIONS[a]}<|sid_begin|>{sid}<|sid_end|>" for a, sid in seen),
        "liked": " <sep> ".join(title + sid for title, sid in events(liked, values["title"])[-2:]),
    }
    lists = {"title": "liked", "action": "history"}
    slots = {k: value for k, value in values.items() if f"{{{lists.get(k, k)}}}" in str(prompt)}
    history = history if "{history}" in str(prompt) else []
    return {"profile": profile, "history": history, "slots": slots}, texts


def answers(version, requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    found = run("recommend", *version, "--device", DEVICE, stdin=lines).splitlines()
    return [{tuple(i["sid"]): i["score"] for i in json.loads(a)["items"]} for a in found]


def assert_reads(version, cases):
    """Each case is a request, and the token IDs that the model must read for it."""
    as_ids = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for _, ids in cases]
    found = answers(version, [request for request, _ in cases] + as_ids)
    for (request, _), got, want in zip(
        cases, found[: len(cases)], found[len(cases) :], strict=True
    ):
        assert got == want, request
    # Otherwise equal scores would prove nothing.
    assert len({str(answer) for answer in found}) == len({tuple(ids) for _, ids in cases})


@pytest.mark.parametrize("kind", [kind for kind in TOKENIZERS if kind != "smollm2"])
def test_slots_give_the_ids_of_the_whole_text(kind, tmp_path):
    checkpoint, rng, cases = Checkpoint(tmp_path, kind), random.Random(0), []
    for profile, prompt in list(PROMPTS.items()) * 30:
        request, texts = draw(rng, profile, prompt)
        cases.append((request, checkpoint.tokenizer.encode(prompt.format(**texts))))
    assert_reads(checkpoint.build(policy("prompt", PROMPTS)), cases)


@pytest.mark.parametrize(
    "kind, template",
    [
        ("byte-level", "qwen3"),
        ("byte-level", "llama3_1"),
        ("metaspace-first", "llama3"),
        ("llama", "tinyllama"),
        ("smollm2", None),
    ],
)
def test_messages_give_the_ids_of_apply_chat_template(kind, template, tmp_path):
    checkpoint = Checkpoint(tmp_path, kind, template and chat_template(template))
    rng, cases = random.Random(1), []
    for profile, messages in list(MESSAGES.items()) * 20:
        request, texts = draw(rng, profile, messages)
        filled = [one | {"content": one["content"].format(**texts)} for one in messages]
        if profile == "reasoned":
            # transformers will not go on from a message whose line ends Qwen3's template has set.
            ids = checkpoint.chat(filled, continue_final_message=False)
            while ids[-1] != checkpoint.tokenizer.convert_tokens_to_ids("<|sid_begin|>"):
                ids.pop()
        else:
            ids = checkpoint.chat(filled)
        cases.append((request, ids))
    assert_reads(checkpoint.build(policy("messages", MESSAGES)), cases)


def spelling_tokens(rng):
    """Two texts that spell a token: in one, across both, or with the brackets around them."""
    tokens = ["<a_1>", "<b_2><c_4>", "<|im_end|>", "<|sid_begin|>", "</think>", "<sep>", "<user_3>"]
    whole = text(rng) + rng.choice(tokens) + text(rng)
    whole = rng.choice([whole, whole, "a_1> x", "x <|im_end|", "buy", "＜a_1＞"])
    cut = rng.randrange(len(whole) + 1)
    return {"query": whole[:cut], "note": whole[cut:]}


@pytest.mark.parametrize("kind", ["byte-level", "metaspace-always", "llama"])
@pytest.mark.parametrize("key", ["prompt", "messages"])
def test_text_that_spells_a_token_stays_text(kind, key, tmp_path):
    checkpoint = Checkpoint(tmp_path, kind, "{{ messages[0].content }}")
    tokenizer, prompt = checkpoint.tokenizer, "<|im_start|><{query}{note}>{history}"
    plain = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": []}
    plain, rng, cases = Tokenizer.from_str(json.dumps(plain)), random.Random(2), []
    for slots in (spelling_tokens(rng) for _ in range(60)):
        words = plain.encode("<{query}{note}>".format(**slots), add_special_tokens=False).ids
        start, *sid = tokenizer.convert_tokens_to_ids(["<|im_start|>", *CATALOG["1"]])
        cases.append(({"history": ["1"], "slots": slots}, [start, *words, *sid]))
    written = prompt if key == "prompt" else [{"role": "user", "content": prompt}]
    settings = {"slots": {"query": "text", "note": "text"}, "special_tokens": "never"}
    assert_reads(checkpoint.build(settings | {key: written, "max_history": 1}), cases)


def test_scores_with_slots_are_the_models(tmp_path, report):
    checkpoint, rng = Checkpoint(tmp_path), random.Random(3)
    drawn = [draw(rng, profile, prompt) for profile, prompt in list(PROMPTS.items()) * 5]
    prompts = [checkpoint.tokenizer.encode(PROMPTS[r["profile"]].format(**t)) for r, t in drawn]
    version = checkpoint.build(policy("prompt", PROMPTS) | {"max_batch": 4, "top_k": len(SIDS)})
    found = answers(version, [request for request, _ in drawn])

    def bind(model, request):
        return prompted(model, prompts[request])

    assert_agrees(found, checkpoint.search, checkpoint.model, bind, [BEAM] * len(found), report)


def test_the_manuals_policies_build_and_its_request_is_answered(tmp_path):
    checkpoint = Checkpoint(tmp_path, template=chat_template("qwen3"))
    manual = (ROOT / "docs/prompts.md").read_text()
    slots, *others = re.findall(r"```yaml\n((?:prompt|messages):.*?)```", manual, re.S)
    request = json.loads(re.search(r"```json\n(.*?)```", manual, re.S)[1].replace("1203", "3"))
    requests = [request, {"profile": "search", "slots": {"query": "tent"}}, {"history": ["1"]}]
    for written, request in zip([slots, *others], requests, strict=True):
        [answer] = answers(checkpoint.build(yaml.safe_load(written)), [request])
        assert len(answer) >= BEAM - 1
        assert recogem.compare(checkpoint.model, tmp_path / "store", "test") < 1e-4
        shutil.rmtree(tmp_path / "store")
