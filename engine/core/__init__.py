"""The code that runs every tick: the engine, the scheduler, the block manager, and the driver and worker loops."""
