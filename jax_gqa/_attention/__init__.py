"""Fused attention. docs/architecture.md follows a call through these modules."""
