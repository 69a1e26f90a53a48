"""A model as stored data: checkpoints, snapshots, and the migrations from earlier formats."""
