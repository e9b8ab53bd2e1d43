from jaxgd.cli.app import app

app(prog_name="jaxgd")
