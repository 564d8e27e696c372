"""A RESULTS table as examples to learn from."""

import numpy as np

from proberoute.lab.tables import Results
from proberoute.learn.examples import Examples, Responses, check_enough
from proberoute.probes.hashing import prompt_hashes
from proberoute.probes.instructions import jobs_of, whole_texts


def training_examples(results: Results) -> Examples:
    """Its distinct prompts, less any that equals a test prompt."""
    texts = prompt_hashes(results.prompts.texts)
    hashes = prompt_hashes(whole_texts(results.prompts.texts, jobs_of(results.prompts.instructions)))
    is_test, is_biased = results.prompts.in_split("test"), results.prompts.in_split("biased")
    left_out = np.isin(hashes, hashes[is_test]) | (is_biased & np.isin(texts, texts[~is_biased]))
    kept = results.take(~left_out & results.prompts.have_text & np.isfinite(results.score).any(axis=1))
    examples = Examples.from_rows(
        kept.models,
        kept.prompts.texts,
        kept.prompts.input_tokens,
        kept.score,
        kept.input_tokens,
        kept.output_tokens,
        instructions=kept.prompts.instructions,
        responses=responses_of(kept),
        is_biased=kept.prompts.in_split("biased"),
        error_types=kept.error_types,
        sampled=kept.sampled,
    )
    check_enough(examples, " outside the test split" if is_test.any() else "")
    return examples


def responses_of(results: Results) -> Responses | None:
    """None if the table was read without them."""
    text, score, tokens = results.responses, results.response_score, results.response_tokens
    if text is None or score is None or tokens is None or results.mean_logprob is None:
        return None
    is_billed = np.isfinite(results.cost_usd).sum(axis=0) > 0
    return Responses(results.prompts.params, text, score, tokens, results.mean_logprob, is_billed)
