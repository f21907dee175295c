"""Webhook delivery and its address guard."""
