"""The earlier name of `make_backbone`, until training/start.py takes the new one."""

from backbones.backbone import make_backbone as Encoder  # noqa: F401
