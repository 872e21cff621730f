from evoctl.main import main

main()
