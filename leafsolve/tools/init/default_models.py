"""Chooses the pretrained model that a new config starts from, if the user names none."""

from collections.abc import Callable, Sequence

from leafsolve.base.errors import InputError
from leafsolve.data.profiling.base import DatasetProfile
from leafsolve.tools.init.finetuning import BaseModel, measure_coverage, open_base_model

ACCURATE_IMAGE_MODEL = "facebook/dinov2-small"
FAST_IMAGE_MODEL = "timm/efficientnet_b0.ra_in1k"
ENGLISH_TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_TEXT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MIN_PHOTO_SIDE = 48  # pixels
MAX_ACCURATE_PHOTO_COUNT = 10_000  # more are slow on a CPU
MAX_PRETRAINED_TOKENS = 2_000_000  # with padding; more are slow on a CPU, and enough for a bag of words
MAX_ENGLISH_SPLIT_FRACTION = 0.25  # the English tokenizer splits more of the words of another language


def open_default_base_model(profile: DatasetProfile, log: Callable[[str], None]) -> BaseModel | None:
    """Open a small hub model for colour photos or for a table of text only. `log` receives the choice."""
    for name in _list_candidates(profile, log):
        try:
            model = open_base_model(name, log)
        except InputError as error:
            log(f"{name} is unavailable, so the config trains from scratch: {error}")
            return None
        if not (mismatch := _describe_tokenizer_mismatch(model, profile)):
            log(f"Starting from {name}. To train from scratch, pass --from none")
            return model
        log(f"Not starting from {name}: its tokenizer {mismatch}")
    return None


def _list_candidates(profile: DatasetProfile, log: Callable[[str], None]) -> Sequence[str]:
    """Return the models for the type and the size of the data, in order of preference."""
    section, table_input = profile.section, profile.preprocessing.table_input
    is_8_bit_rgb = section.get("channels") == "rgb" and "pixel_range" not in section
    if is_8_bit_rgb and min(profile.examples.shape[2:]) >= MIN_PHOTO_SIDE:
        if profile.sample_count <= MAX_ACCURATE_PHOTO_COUNT:
            return [ACCURATE_IMAGE_MODEL]
        log(f"There are many photos. For a slower and more accurate model, pass --from {ACCURATE_IMAGE_MODEL}")
        return [FAST_IMAGE_MODEL]
    if table_input and table_input.text and profile.has_only_text and "tokens" not in section:
        if profile.sample_count * table_input.text.length <= MAX_PRETRAINED_TOKENS:
            return [ENGLISH_TEXT_MODEL, MULTILINGUAL_TEXT_MODEL]
        log(f"There is enough text to train from scratch. To fine-tune a model, pass --from {ENGLISH_TEXT_MODEL}")
    return []


def _describe_tokenizer_mismatch(model: BaseModel, profile: DatasetProfile) -> str | None:
    """Return why the tokenizer of `model` does not suit the data, as a predicate, or None if it does."""
    coverage = measure_coverage(model, profile)
    if not coverage:
        return None
    if loss := coverage.describe_loss(profile.section.get("max_unknown")):
        return loss
    if model.name == ENGLISH_TEXT_MODEL and coverage.split_fraction > MAX_ENGLISH_SPLIT_FRACTION:
        return f"splits {coverage.split_fraction:.0%} of the words, which suggests a language other than English"
    return None
