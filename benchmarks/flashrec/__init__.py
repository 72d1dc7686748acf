"""recogem beside FlashRec. Here, a bare `import flashrec` means the peer's own package."""
