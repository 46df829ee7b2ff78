"""Decides what the webhook does to a pod. Nothing here uses the network."""

from initializer.admission.decision import Decision, is_model_pod, is_pinned, review
from initializer.admission.settings import AdmissionSettings, UnknownSetting, load_settings

__all__ = [
    "AdmissionSettings",
    "Decision",
    "UnknownSetting",
    "is_model_pod",
    "is_pinned",
    "load_settings",
    "review",
]
