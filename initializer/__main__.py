from initializer.cli import run

run()
