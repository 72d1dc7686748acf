"""Small transformers models whose vocabulary spells SIDs, with a catalog, policy and requests."""

import json
import random

import torch
import transformers
from binary import recommend, write_json
from oracle import Search, random_sids
from tokenizers import Tokenizer, models, pre_tokenizers, processors

# Codes are missing, as where only the used ones were added to a tokenizer.
CODES = [[c for c in range(size) if c % 5 != 3] for size in (23, 14, 31)]
MAX_HISTORY = 40


def spell(sid):
    return [f"<{letter}_{code}>" for letter, code in zip("abc", sid)]


# In text order, so that a token's ID is no base plus its code.
SID_TOKENS = sorted(f"<{letter}_{code}>" for letter, level in zip("abc", CODES) for code in level)
WORDS = ["<pad>", "</s>", "<unk>", "<s>", "bought", "next", ",", ":", "."]
VOCAB = len(WORDS) + len(SID_TOKENS) + 5

T5 = dict(d_model=44, d_kv=24, num_heads=3, d_ff=75, num_layers=2, decoder_start_token_id=0)
DECODER = dict(
    hidden_size=48,
    intermediate_size=83,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=2,
    pad_token_id=0,
)
PROMPT = {"prompt": "bought {history}. next:", "separator": ", "}


def base_settings(family):
    return {"vocab_size": VOCAB} | (T5 if family == "t5" else DECODER)


def untrained(family, settings):
    """The class that loads such a model, the model, and its tokenizer."""
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    if family == "t5":
        auto, tokenizer = transformers.AutoModelForSeq2SeqLM, word_tokenizer("$A </s>")
    else:
        auto, tokenizer = transformers.AutoModelForCausalLM, word_tokenizer("<s> $A")
    return auto, auto.from_config(config), tokenizer


def word_tokenizer(wrapping):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = [(word, WORDS.index(word)) for word in ("<s>", "</s>")]
    words.post_processor = processors.TemplateProcessing(wrapping, special_tokens=special)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    tokenizer.add_tokens(SID_TOKENS)
    return tokenizer


def randomize(model):
    """transformers starts with norms of one, biases of zero and flat logits, hiding mistakes."""
    torch.manual_seed(0)
    config = model.config
    for name, tensor in model.named_parameters():
        if tensor.ndim == 1:
            tensor.normal_(float(name.endswith("weight")), 0.2)
        elif "relative_attention_bias" in name:
            tensor.normal_()
        elif len(tensor) == config.vocab_size:
            scaled = getattr(config, "scale_decoder_outputs", False)
            tensor.normal_(std=1.0 if scaled else 1.5 * tensor.shape[1] ** -0.5)
        else:  # T5's queries carry the scale of its attention.
            inputs = tensor.shape[1] * (config.d_kv if name.endswith(".q.weight") else 1)
            tensor.normal_(std=inputs**-0.5)


class Scenario:
    def __init__(self, tokenizer, policy, lengths, mixed=False):
        rng = random.Random(0)
        sids = sorted(random_sids(rng, CODES, 400, mixed))
        self.catalog = {str(item): spell(sid) for item, sid in enumerate(sids)}
        self.policy = {"max_history": MAX_HISTORY, "max_batch": 7} | policy
        self.histories = [rng.choices(list(self.catalog), k=length) for length in lengths]
        self.prompts = [tokenizer.encode(self.render(history)) for history in self.histories]
        self.search = Search(
            [
                {code: tokenizer.convert_tokens_to_ids(f"<{letter}_{code}>") for code in level}
                for letter, level in zip("abc", CODES)
            ],
            set(sids),
            [policy["beam"]],
            policy.get("softmax", "model"),
            policy.get("constrain", True),
            tokenizer.encode(policy.get("suffix", ""), add_special_tokens=False),
        )

    def render(self, history):
        items = ["".join(self.catalog[item]) for item in history[-MAX_HISTORY:]]
        text = self.policy.get("separator", "").join(items)
        return self.policy.get("prompt", "{history}").format(history=text)

    def answers(self, scratch, checkpoint, *flags):
        catalog = write_json(scratch / "catalog.json", self.catalog)
        policy = write_json(scratch / "policy.yaml", self.policy)
        requests = [{"history": history} for history in self.histories]
        return recommend(scratch, checkpoint, catalog, policy, requests, *flags)

    def bind(self, model, request):
        return prompted(model, self.prompts[request])


def prompted(model, tokens):
    """The model with this prompt, as `Search` takes it."""
    prompt = torch.tensor([tokens])
    if not model.config.is_encoder_decoder:

        def continued(prefixes):
            tokens = torch.cat([prompt.expand(len(prefixes), -1), prefixes], 1).to(model.device)
            return model(tokens, use_cache=False, logits_to_keep=1).logits[:, -1].cpu()

        return continued
    encoded = model.encoder(prompt).last_hidden_state

    def decoded(prefixes):
        start = torch.full((len(prefixes), 1), model.config.decoder_start_token_id)
        return model(
            encoder_outputs=(encoded.expand(len(prefixes), -1, -1),),
            decoder_input_ids=torch.cat([start, prefixes], 1),
            use_cache=False,
        ).logits[:, -1]

    return decoded
