from ecjax.cli import main

main()
