"""The names of a decoder's inputs and outputs. They are optimum's, and others are renamed."""

INPUT_IDS = "input_ids"
MASK = "attention_mask"
POSITIONS = "position_ids"
CACHE_POSITION = "cache_position"
ENCODED = "encoder_hidden_states"
ENCODER_MASK = "encoder_attention_mask"
USE_CACHE = "use_cache_branch"
LOGITS = "logits"

# What a paged cache adds.
PAGES, NEW_PAGES = "cache_pages", "new_cache_pages"
TABLES = "page_tables"
STARTS = "cached_lengths"


def is_past(name: str) -> bool:
    return name.startswith("past")


def is_cross(name: str) -> bool:
    """Whether a past holds the encoder's keys or values, which never change."""
    return ".encoder." in name


def present_name(past: str) -> str:
    return "present" + past.removeprefix("past_key_values").removeprefix("past")
