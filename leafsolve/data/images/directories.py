"""Finds the image files, classes, splits and masks in a directory tree."""

import os
from collections.abc import Collection
from pathlib import Path

from leafsolve.base.errors import InputError, OptionError
from leafsolve.base.terminal import format_count, format_list, warn
from leafsolve.data.images.names import (
    HIDDEN_NAME,
    MASK_WORD,
    MAX_AMBIGUOUS_CLASS_COUNT,
    find_image_mask_pair,
    get_sample_key,
    get_split_rank,
    has_word,
    is_split_name,
    remove_unused_annotations,
)

IMAGE_SUFFIXES = (
    ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp",
)  # fmt: skip
VOC_MASK_DIRECTORY = "SegmentationClass"  # it covers only some of the images, which other tasks share
TOP_LEVEL_HINT = "pass --set data.class_depth=1"

ImageTree = dict[tuple[str, ...], list[str]]  # the image files of each directory that has any, by its relative path


def _scan_directory(path: Path) -> tuple[ImageTree, int]:
    """Return the images under `path`, and the number of other files. Symbolic links never duplicate a directory."""
    root = path.resolve()
    visited: set[Path] = set()

    def should_visit(directory: Path) -> bool:
        target = directory.resolve()
        is_in_tree = target.is_relative_to(root) and not any(map(HIDDEN_NAME.match, target.relative_to(root).parts))
        if target in visited or (directory.is_symlink() and (is_in_tree or root.is_relative_to(target))):
            return False
        visited.add(target)
        return True

    tree: ImageTree = {}
    other_file_count = 0
    for directory, subdirectories, file_names in os.walk(path, followlinks=True):
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not HIDDEN_NAME.match(name) and should_visit(Path(directory, name))
        ]
        images = [
            name for name in sorted(file_names) if name.lower().endswith(IMAGE_SUFFIXES) and not HIDDEN_NAME.match(name)
        ]
        if images:
            tree[Path(directory).relative_to(path).parts] = [os.path.join(directory, name) for name in images]
        other_file_count += len(file_names) - len(images)
    if not tree:
        raise InputError(f"{path}: contains no .npy files and no images ({', '.join(IMAGE_SUFFIXES)})")
    return tree, other_file_count


def _list_children(tree: ImageTree) -> list[str]:
    """Return the names of the top-level directories."""
    return list(dict.fromkeys(parts[0] for parts in tree if parts))


def _get_subtree(tree: ImageTree, name: str) -> ImageTree:
    return {parts[1:]: files for parts, files in tree.items() if parts[:1] == (name,)}


def _list_files(tree: ImageTree) -> list[str]:
    return [file for files in tree.values() for file in files]


def _get_stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0]


def _skip_wrappers(path: Path, tree: ImageTree, classes: Collection[str] = ()) -> tuple[Path, ImageTree]:
    """Descend through directories that contain only one subtree, as extracted archives often do."""
    while len(children := _list_children(tree)) == 1 and children[0] not in classes:
        subtree = _get_subtree(tree, children[0])
        if not _list_children(subtree):
            break
        path, tree = path / children[0], subtree
    return path, tree


def _list_labelled_splits(tree: ImageTree) -> list[str]:
    """Return the split directories that contain class directories, the training split first.

    A directory called "train" among directories without split names is a class.
    """
    ranks = {name: get_split_rank(name) for name in _list_children(tree)}
    splits = [name for name in ranks if ranks[name] in (0, 1, 2) and _list_children(_get_subtree(tree, name))]
    splits.sort(key=lambda name: ranks[name] or 0)
    has_split_layout = any(ranks.values()) or None not in ranks.values()
    return splits if splits and ranks[splits[0]] == 0 and has_split_layout else []


def find_split_directories(path: Path) -> list[Path]:
    """Return the training directory under `path`, followed by the validation directory if there is one."""
    path, tree = _skip_wrappers(path, _scan_directory(path)[0])
    splits = _list_labelled_splits(tree)
    if not splits:
        return [path]

    def list_classes(split: str, known_classes: Collection[str] = ()) -> set[str]:
        return set(_list_children(_skip_wrappers(path, _get_subtree(tree, split), known_classes)[1]))

    train, *other_splits = splits
    classes = list_classes(train)
    validation_splits = [
        name for name in other_splits if get_split_rank(name) and list_classes(name, classes) & classes
    ]
    return [path / name for name in (train, *validation_splits[:1])]


def list_image_files(path: Path) -> list[str]:
    """Return the images under the directory `path`, or the file `path` itself."""
    return _list_files(_scan_directory(path)[0]) if path.is_dir() else [str(path)]


def list_class_images(
    path: Path, depth: int | None, classes: Collection[str] = ()
) -> tuple[list[str], list[str] | None]:
    """Return the images under `path` and their class names, which are None if there are no class directories.

    Args:
        path: The root directory.
        depth: The level of the class directories, from 1, or None to infer the layout.
        classes: The class names of a trained model.
    """
    full_tree, other_file_count = _scan_directory(path)
    root, tree = _skip_wrappers(path, full_tree, classes)
    if depth and set(_list_children(tree)).isdisjoint(classes):
        tree = {parts: files for parts, files in tree.items() if len(parts) >= depth}
    else:
        tree = _select_class_directories(root, tree, classes)
        depth = 1
    if not _list_children(tree):
        return _list_files(full_tree), None
    samples = [(file, parts[depth - 1]) for parts, files in tree.items() if parts for file in _remove_masks(files)]
    if skipped_count := other_file_count + len(_list_files(full_tree)) - len(samples):
        warn(f"{path}: skipped {format_count(skipped_count, 'unrelated file')}")
    return [file for file, _ in samples], [label for _, label in samples]


def _remove_masks(files: list[str]) -> list[str]:
    """Return the `files` of one directory without the masks of other files. A class called "mask" keeps all."""
    stems = {file: _get_stem(file) for file in files}
    masks = {file for file, stem in stems.items() if MASK_WORD.search(stem.lower()) and has_word(stem, MASK_WORD)}
    if not masks or has_word(os.path.basename(os.path.dirname(files[0])), MASK_WORD):
        return files
    image_keys = {get_sample_key(stem) for file, stem in stems.items() if file not in masks}
    return [file for file in files if file not in masks or get_sample_key(stems[file]) not in image_keys]


def _select_class_directories(path: Path, tree: ImageTree, classes: Collection[str]) -> ImageTree:
    """Return `tree` without splits and nested copies of the classes. Raise `InputError` for an ambiguous layout."""
    children = _list_children(tree)
    candidates = [name for name in children if name not in classes]
    if len(candidates) == len(children) and (splits := _list_labelled_splits(tree)):
        raise OptionError(
            f"{path} contains splits, not classes: use {path / splits[0]}, with another as `val`", "train"
        )
    subdirectories = {name: _list_children(_get_subtree(tree, name)) for name in candidates}
    _validate_class_level(path, subdirectories)
    excluded = [
        name
        for name in candidates
        if (get_split_rank(name) and is_split_name(name)) or len({*subdirectories[name]} & {*children}) > 1
    ]
    if excluded and all(get_split_rank(name) is not None for name in children):
        raise InputError(f"{path}: contains the splits {format_list(candidates)}, but they have no class directories")
    for name in excluded:
        warn(f"{path}: the directory {name} is skipped because it is not a class; if it is one, {TOP_LEVEL_HINT}")
    tree = {parts: files for parts, files in tree.items() if not (parts and parts[0] in excluded)}
    if excluded:
        inner_path, inner_tree = _skip_wrappers(path, tree, classes)
        if inner_path != path:
            return _select_class_directories(inner_path, inner_tree, classes)
    _validate_class_directories(path, tree, [name for name in candidates if name not in excluded])
    return tree


def _validate_class_level(path: Path, subdirectories: dict[str, list[str]]) -> None:
    """Reject image and mask directories, and two levels that could each be the classes."""
    common_names = sorted(set.intersection(*map(set, subdirectories.values()))) if len(subdirectories) > 1 else []
    if pair := find_image_mask_pair(list(subdirectories)) or find_image_mask_pair(common_names):
        hint = f"; if they are, {TOP_LEVEL_HINT}" if pair[0] in subdirectories else ""
        raise InputError(
            f"{path}: contains images and masks ({', '.join(pair)}), which are not classes{hint}. "
            "To train on masks, set `task: segmentation`"
        )
    if len(common_names) > 1 and any(get_split_rank(name) is None for name in common_names):
        raise InputError(
            f"{path}: the directories {format_list(list(subdirectories))} each contain {format_list(common_names)}, "
            f"and either level could be the classes. For the outer level, {TOP_LEVEL_HINT}; "
            "for the inner level, --set data.class_depth=2"
        )


def _validate_class_directories(path: Path, tree: ImageTree, names: list[str]) -> None:
    """Reject class directories of mixed depth, and those among `names` that could be splits."""
    nested = [name for name in names if (name,) not in tree and len(_list_children(_get_subtree(tree, name))) > 1]
    flat = [name for name in names if (name,) in tree]
    if nested and flat:
        raise InputError(
            f"{path}: {flat[0]} contains images, but {nested[0]} contains directories of images. If both are classes, "
            f"{TOP_LEVEL_HINT}; if the inner directories are, --set data.class_depth=2"
        )
    splits = [name for name in names if get_split_rank(name)]
    if splits and len(_list_children(tree)) <= MAX_AMBIGUOUS_CLASS_COUNT:
        raise InputError(f"{path}: {splits[0]} may be a split: if so, move it out. If it is a class, {TOP_LEVEL_HINT}")


def has_masks(path: Path) -> bool:
    """Return whether `path` contains an image directory and a mask directory, with one mask for each image."""
    try:
        images, masks = list_images_and_masks(path, labelled=True, quiet=True)
    except InputError:
        return False
    return len(images) > 1 and os.path.dirname(images[0]) != os.path.dirname(masks[0])


def list_images_and_masks(path: Path, labelled: bool, quiet: bool = False) -> tuple[list[str], list[str]]:
    """Return the images under `path` that are not masks, and the mask of each if `labelled`.

    Unless `quiet`, files that belong to no pair are reported.
    """
    tree = _scan_directory(path)[0]
    pairs = (find_image_mask_pair(sorted({parts[level] for parts in tree if parts[level:]})) for level in range(3))
    pair = next(filter(None, pairs), None)
    images = []
    masks: dict[object, str | None] = {}  # None if several masks have the key
    for parts, files in tree.items():
        non_mask_files = set(_remove_masks(files))
        directory_key = tuple(name for name in parts if name not in (pair or ()))
        for file in remove_unused_annotations(files):
            key = (directory_key, get_sample_key(_get_stem(file)))
            if file not in non_mask_files or (pair and pair[1] in parts):
                masks[key] = None if key in masks else file
            elif not pair or pair[0] in parts:
                images.append((key, file))
    if labelled and pair and pair[1] == VOC_MASK_DIRECTORY:
        images = [(key, file) for key, file in images if key in masks]
    image_files = [file for _, file in images]
    if not labelled:
        return image_files, []
    if not masks or not images:
        raise InputError(f"{path}: expected an image directory and a mask directory, such as images and masks")
    if unmatched := [file for key, file in images if not masks.get(key)]:
        raise InputError(
            f"{path}: each image needs one mask with a matching name, but these have none or several: "
            f"{format_list(unmatched)}"
        )
    if not quiet and (skipped_count := len(_list_files(tree)) - 2 * len(images)):
        warn(f"{path}: skipped {format_count(skipped_count, 'image file')} outside the pairs of an image and a mask")
    return image_files, [str(masks[key]) for key, _ in images]
