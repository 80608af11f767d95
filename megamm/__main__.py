from megamm.commands.main import main

main()
