from bonsai.cli.main import main

main()
