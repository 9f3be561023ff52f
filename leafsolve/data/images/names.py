"""Infers from the name of a directory or file whether it is a split, a set of images or a set of masks."""

import re

# The names of split directories by rank: rank 0 is for training, and a lower rank is preferred for validation.
SPLIT_WORDS = [
    re.compile(pattern)
    for pattern in (
        "train|training|trn|learn|learning",
        "val|valid|validation|validate|dev|eval|evaluation",
        "test|testing|tst|holdout",
        "pred|predict|predictions?|inference|unlabell?ed|unsorted",
    )
]
IMAGE_WORD = re.compile(r"images?|imgs?|inputs?|photos?|pic(ture)?s?|frames?|originals?|raw|rgb|scans?|png|jpe?g|tiff?")
MASK_WORD = re.compile(r"masks?|labels?|ann(ot|otation)?s?|gts?|(ground)?truths?|seg(ment\w+|s)?|trimaps?|targets?")
UNAMBIGUOUS_MASK_WORD = re.compile(
    r"masks|labels|annot|annotations|gts?|(ground)?truths?|trimaps"
)  # unlikely class names
STOP_WORD = re.compile(rf"{IMAGE_WORD.pattern}|\d+|sets?|data|dataset|split|seg|to|single|public|private|unknown")
MAX_AMBIGUOUS_CLASS_COUNT = 10  # with more directories, names such as test_tube and ski_mask are classes
CITYSCAPES_SUFFIX = re.compile(r"_leftImg8bit$|_gt(Fine|Coarse)_label(Train)?Ids$")
HIDDEN_NAME = re.compile(r"\.|__\w|@eaDir|[@#$]recycle", re.IGNORECASE)  # prefixes of system files


def _split_words(name: str) -> list[str]:
    """Split `name` into lower-case words: "leftImg8bit" gives left, img, 8 and bit."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    name = re.sub(r"(?<=[a-z])(?=(?:set|data|images|imgs|annot)\b)", " ", name)
    name = re.sub(r"hold[\W_]out", "holdout", name)
    return re.findall(r"\d+|[^\W\d_]+", name)


def has_word(name: str, pattern: re.Pattern[str]) -> bool:
    """Return whether a whole word of `name` matches `pattern`."""
    return any(map(pattern.fullmatch, _split_words(name)))


def get_split_rank(name: str) -> int | None:
    """Return the index of the first pattern in `SPLIT_WORDS` that matches a word of `name`, if any."""
    return next((rank for rank, pattern in enumerate(SPLIT_WORDS) if has_word(name, pattern)), None)


def is_split_name(name: str) -> bool:
    """Return whether `name` can only be a split: test_images is one, whereas test_tube may be a class."""
    other_words = [word for word in _split_words(name) if not any(pattern.fullmatch(word) for pattern in SPLIT_WORDS)]
    return get_split_rank(name) is not None and all(map(STOP_WORD.fullmatch, other_words))


def find_image_mask_pair(names: list[str]) -> tuple[str, str] | None:
    """Return the image directory and the mask directory among the directory `names`, if there is such a pair."""
    for name in sorted(filter(is_split_name, names), key=lambda name: get_split_rank(name) or 0):
        for other in names:  # such as train and trainannot, among the directories of other splits
            if other != name and other.startswith(name) and has_word(other.removeprefix(name), UNAMBIGUOUS_MASK_WORD):
                return name, other
    names = sorted(names, key=lambda name: get_split_rank(name) or 0)
    mask_names = [name for name in names if has_word(name, MASK_WORD)]
    is_unambiguous = len(mask_names) < 3 and any(has_word(name, UNAMBIGUOUS_MASK_WORD) for name in mask_names)
    accepts_any_name = is_unambiguous and len(names) < 4
    image_names = [
        name for name in names if name not in mask_names and (accepts_any_name or has_word(name, IMAGE_WORD))
    ]
    if mask_names and image_names and len(names) <= MAX_AMBIGUOUS_CLASS_COUNT:
        return image_names[0], mask_names[0]
    return None


def remove_unused_annotations(files: list[str]) -> list[str]:
    """Return the `files` of one directory. Of Cityscapes' annotations of an image, only one class mask remains."""
    for suffix in ("_labelTrainIds.png", "_labelIds.png"):
        if masks := [file for file in files if file.endswith(suffix)]:
            return masks
    return files


def get_sample_key(stem: str) -> tuple[str, ...]:
    """Return the words of a file `stem` that identify its sample: img_7 and 7_mask have the same key."""
    stem = CITYSCAPES_SUFFIX.sub("", stem)
    stem = re.sub(r"(?i)(?<=\d)([\W_]mask)[-_]?\d$", r"\1", stem)  # drops the number of one of several masks
    return tuple(word for word in _split_words(stem) if not (MASK_WORD.fullmatch(word) or IMAGE_WORD.fullmatch(word)))
