"""Requests that come and go at any time: the core that `AsyncLLM` and the server share, and the HTTP side.

    caller's event loop                       the driver's thread
    Client ── orders, aborts ───────────────▶ Relay ── steps the engine
       ▲ ◀─── new tokens, counts ─────────────┘

The messages are JSON values, so the server's Client can run in a process of its own, which shares no GIL with the tick.
"""
