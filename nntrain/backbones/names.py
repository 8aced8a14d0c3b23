"""The hub names of the backbones that docs/backbones.md lists."""

from difflib import SequenceMatcher

DEFAULT_BACKBONE = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
LARGER_BACKBONE = "timm/efficientnet_b0.ra_in1k"
DOCUMENTED_BACKBONES = (DEFAULT_BACKBONE, LARGER_BACKBONE, "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")


def format_backbone_hint(name: str) -> str:
    """Return the hint for the unknown backbone `name`, which suggests the most similar documented one."""

    def count_matching_characters(candidate: str) -> int:
        return sum(block.size for block in SequenceMatcher(None, name.lower(), candidate).get_matching_blocks())

    similar_name = max(DOCUMENTED_BACKBONES, key=count_matching_characters)
    return f"set model.backbone to a hub name, such as {similar_name}, to a local directory, or to none"
