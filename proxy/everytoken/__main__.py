from everytoken.cli.main import main

main()
