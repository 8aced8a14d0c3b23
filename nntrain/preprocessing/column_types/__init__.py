"""The column types. To add one, subclass `base.Column` in a new module and list it in `registry.COLUMN_TYPES`."""
