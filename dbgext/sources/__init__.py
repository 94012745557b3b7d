"""Where answers come from. Every source looks alike: ask a handler of some ranks, get `Replies`."""
