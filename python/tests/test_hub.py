"""Published models with SID tokens added, against transformers."""

import pytest
import torch
import transformers
from agreement import assert_agrees, assert_same
from binary import DEVICE
from token_models import SID_TOKENS, Scenario

LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\nI bought {history}. What next?<|im_end|>\n<|im_start|>assistant\n"
CASES = {
    "google-t5/t5-small": (transformers.AutoModelForSeq2SeqLM, {"suffix": "</s>"}),
    "distilbert/distilgpt2": (
        transformers.AutoModelForCausalLM,
        {"prompt": "I'd bought  {history}.\nNext:", "separator": ", ", "suffix": "<|endoftext|>"},
    ),
    LLM: (
        transformers.AutoModelForCausalLM,
        {"prompt": CHAT, "separator": ", ", "suffix": "\n<|im_end|>"},
    ),
}
BEAM = 6


def generate(model, prompt, search):
    """Constrained beam search as evaluation scripts run it, but with scores left as sums."""
    spelt = {
        (*(level[code] for level, code in zip(search.tokens, sid)), *search.suffix): sid
        for sid in search.sids
    }
    start = 1 if model.config.is_encoder_decoder else len(prompt)

    def allowed(_, tokens):
        prefix = tuple(tokens[start:].tolist())
        return list({s[len(prefix)] for s in spelt if s[: len(prefix)] == prefix}) or [0]

    found = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt)),
        prefix_allowed_tokens_fn=allowed,
        max_new_tokens=len(search.tokens) + len(search.suffix),
        num_beams=BEAM,
        num_return_sequences=BEAM,
        length_penalty=0.0,
        output_scores=True,
        return_dict_in_generate=True,
    )
    sids = [spelt[tuple(tokens[start:])] for tokens in found.sequences.tolist()]
    return dict(zip(sids, found.sequences_scores.tolist()))


def with_sid_tokens(name, folder):
    """The model and its tokenizer, which are also saved in `folder`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = CASES[name][0].from_pretrained(name, dtype=torch.float32)
    known = len(tokenizer)
    tokenizer.add_tokens(SID_TOKENS)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    # New tokens start as copies of ordinary words, which the model tells apart.
    table = model.get_input_embeddings().weight
    table[known:] = table[1000 : 1000 + len(SID_TOKENS)]
    for saved in (model, tokenizer):
        saved.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.skipif(DEVICE != "cpu", reason="compares in f32")
@pytest.mark.parametrize("name", CASES)
def test_published_model(name, tmp_path, report):
    model, tokenizer = with_sid_tokens(name, tmp_path / "model")
    scenario = Scenario(tokenizer, {"beam": BEAM, "max_batch": 3} | CASES[name][1], [1, 4, 12])
    answers = scenario.answers(tmp_path, tmp_path / "model")
    assert_same(answers, [generate(model, p, scenario.search) for p in scenario.prompts], report)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_pretrained_llm_errs_as_pytorch_does(precision, tmp_path, report):
    """Its activations pass 20,000, which no small or random model's do."""
    model, tokenizer = with_sid_tokens(LLM, tmp_path / "model")
    policy = {"beam": 64, "max_batch": 1, "max_history": 16, "constrain": False}
    lengths = range(1, 17)
    scenario = Scenario(tokenizer, policy | {"prompt": CHAT, "precision": precision}, lengths)
    answers = scenario.answers(tmp_path, tmp_path / "model")
    caps, fp8 = [policy["beam"]] * len(lengths), precision == "fp8"
    assert_agrees(answers, scenario.search, model.cuda(), scenario.bind, caps, report, fp8)
