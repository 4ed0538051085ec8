from pyaici.cli import main


def test_doctor_finds_a_working_server(server, monkeypatch, capsys):
    monkeypatch.setenv("AICI_API_KEY", server.api_key)
    assert main(["doctor", "--url", server.url]) == 0
    assert "ok    server: a trial run gave" in capsys.readouterr().out
