from kvmem.cli import main

raise SystemExit(main())
