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
TABLES = "page_tables"
STARTS = "past_lengths"


def is_past(name: str) -> bool:
    return name.startswith("past") and name != STARTS


def is_cross(name: str) -> bool:
    """Whether a past holds the encoder's keys or values, which never change."""
    return ".encoder." in name


def present_name(past: str) -> str:
    return "present" + past.removeprefix("past_key_values").removeprefix("past")
