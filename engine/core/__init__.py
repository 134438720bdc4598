"""The tick: the engine, its scheduler and block manager, and the loops of the driver and the workers."""
