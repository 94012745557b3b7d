"""On the path of `make check`, so that a test which needs torch cannot slip into it."""

raise SystemExit("This test starts torch. Mark it with @pytest.mark.torch.")
