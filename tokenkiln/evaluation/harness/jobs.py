"""lm-eval's kinds of request, and its settings for generation, as jobs for an engine."""

from tokenkiln.config.plans import Job
from tokenkiln.config.schema import Options, Sampling
from tokenkiln.util.errors import KilnError

REQUEST_TYPES = {"generate": "generate_until", "likelihood": "loglikelihood", "rolling": "loglikelihood_rolling"}
_LIMITS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")  # the first one given counts
_USUAL_LIMIT = 256
_KNOWN = (*_LIMITS, "until", "do_sample", "temperature", "top_p", "top_k")
_WITHOUT_EFFECT = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1,
    "length_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "use_cache": True,
}


def generation_job(key: str, settings: Options, repeats: int = 1) -> Job:
    """`settings` are a task's generation_kwargs."""
    for name, value in settings.items():
        if name not in _KNOWN and value not in (None, _WITHOUT_EFFECT.get(name)):
            raise KilnError(
                f"{key}: it generates with {name}: {value}, which tokenkiln's engines cannot do. They decode greedily, "
                "or sample with temperature, top_p and top_k."
            )
    until = settings.get("until") or []
    stop = [str(text) for text in (until if isinstance(until, list) else [until]) if text]
    try:
        limit = int(next((settings[name] for name in _LIMITS if settings.get(name) is not None), _USUAL_LIMIT))
        temperature = float(settings.get("temperature", 1 if settings.get("do_sample") else 0) or 0)
        top_p, top_k = float(settings.get("top_p") or 1), max(int(settings.get("top_k") or 0), 0)
        if limit < 1 or temperature < 0 or not 0 < top_p <= 1:
            raise ValueError("a value is out of range")
    except (TypeError, ValueError) as error:
        raise KilnError(f"{key}: its generation_kwargs cannot be used: {error}.") from None
    if settings.get("do_sample") is False or not temperature:
        return Job("generate", limit, stop)  # its repeats would all be the same
    return Job("generate", limit, stop, Sampling(temperature=temperature, top_p=top_p, top_k=top_k or None), repeats)
