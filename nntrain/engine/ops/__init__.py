"""Operations that layers record on a tape. Each operation selects its own micro-kernel."""
