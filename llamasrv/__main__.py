from llamasrv.cli import main

main()
