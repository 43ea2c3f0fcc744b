"""Check that a model reads the data's token ids as the data's tokenizer means them."""

from tokenkiln.chat.config import TokenizerPlan
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import warn

# Heads are padded to a round size: Phi-2's by 1.8%, and most by less than 128 ids.
_PADDING_STEP, _MOST_PADDING_IDS, _MOST_PADDING_SHARE = 8, 128, 0.02


def require_same_tokenizer(
    data: Tokenizer, own: TokenizerPlan | None, model_size: int, ctx: RunContext, key: str, remedy: str = ""
) -> Tokenizer | None:
    """Raise an error if a model of `model_size` ids reads the data's ids differently. Return its tokenizer, or None."""
    if not own:
        _require_fitting_size(data, model_size, key)
        warn(f"{key}: it has no tokenizer files, so only its vocabulary's size shows that it reads the data's ids.")
        return None
    tokenizer = resolve_tokenizer(own, ctx)
    data.require_same_ids(tokenizer, key, remedy)
    return tokenizer


def _require_fitting_size(data: Tokenizer, size: int, key: str) -> None:
    """Refuse a vocabulary that differs from the data's by more than a head's padding, or a few special tokens."""
    padding = size - data.vocab_size
    if padding > 0:
        fits = size % _PADDING_STEP == 0 and padding <= max(_MOST_PADDING_IDS, _MOST_PADDING_SHARE * data.vocab_size)
    else:
        fits = data.control_ids.issuperset(range(size, data.vocab_size))
    if not fits:
        raise KilnError(
            f"{key}: it has no tokenizer files, and its vocabulary of {size:,} ids does not fit the data's tokenizer, "
            f"which has {data.vocab_size:,}. Put the model's tokenizer files in its folder, and set tokenizer to them."
        )
