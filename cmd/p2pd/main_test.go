package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"p2pd/internal/daemon"
	. "p2pd/internal/testbed"
	"p2pd/internal/version"
)

func p2pd(t *testing.T, args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	if run(Context(t), args, &stdout, &stderr) != 0 {
		return stdout.String(), errors.New(stderr.String())
	}
	return stdout.String(), nil
}

func prints(t *testing.T, want []string, args ...string) {
	t.Helper()
	out, err := p2pd(t, args...)
	Must(t, err)
	Fails(t, errors.New(out), nil, want...)
}

func fileWith(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "p2pd.toml")
	Must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestDemoVerifiesAndShowsEachLinksShare(t *testing.T) {
	prints(t, []string{"25 tensors", "every byte is identical", "SHARE"}, "demo", "--encrypt=false")
	prints(t, []string{"SHA-256", "quic"}, "demo", "--transport=quic", fileWith(t, string(Noise(1<<20, 1))))
}

func TestCommandsTalkToADaemon(t *testing.T) {
	cluster := Start(t, 2, daemon.Config{})
	cluster.Group("job \x1b[31m", 0, 1)
	t.Setenv("P2PD_SOCKET", cluster.Daemons[0].Socket())
	from, to := fileWith(t, "content"), t.TempDir()
	received := make(chan error)
	go func() {
		_, err := p2pd(t, "recv", to, "--from", "n0", "--label", "x", "--socket", cluster.Daemons[1].Socket())
		received <- err
	}()
	prints(t, []string{"to n1: 1 file, 7 B"}, "send", from, "--to", "n1", "--label", "x")
	Must(t, <-received)
	prints(t, []string{"bit/s to n1", "SHARE"}, "bench", "n1", "--duration", "0.1")
	prints(t, []string{"node n0", `job \x1b[31m, rank 0 of 2 (pid `, "control"}, "status")
	prints(t, []string{`"members": [`, `"lost": []`, `"sent_bytes":`, `"interface": "lo"`}, "status", "--json")
	t.Setenv("P2PD_VERSION", "0.1.0")
	prints(t, []string{"published m version"}, "publish", "m", from)
	prints(t, []string{"fetched m version"}, "fetch", "m", to)
	_, err := p2pd(t, "send", from, "--to", "n1", "--timeout", "50ms")
	Fails(t, err, nil, "timed out", "p2pd recv PATH --from n0")
}

func TestAFlagBeatsAVariableWhichBeatsTheFile(t *testing.T) {
	flags := serveCommand().Flags()
	Must(t, flags.Parse([]string{"--name=flag"}))
	t.Setenv("P2PD_NAME", "variable")
	t.Setenv("P2PD_CLUSTER", "variable")
	t.Setenv("P2PD_JOIN", "a,b")
	Must(t, applyEnvironment(flags))
	Must(t, applyFile(flags, fileWith(t, "\ufeffname = 'file'\r\ncluster = 'file'\r\njoin = ['c']\r\nlink_port = 9\r\nencrypt = false\r\ntransport = ['tcp', 'quic']\r\n")))
	var got []string
	for _, name := range []string{"name", "cluster", "join", "link-port", "encrypt", "transport"} {
		got = append(got, flags.Lookup(name).Value.String())
	}
	if fmt.Sprint(got) != "[flag variable [a,b] 9 false [tcp,quic]]" {
		t.Fatal(got)
	}
}

func TestABadConfigurationNamesTheLineAndTheCause(t *testing.T) {
	for content, want := range map[string]string{
		"name = 'a'\n\nmin-chunck = '1M'": `line 3: unknown key "min-chunck": did you mean "min-chunk"?`,
		"# sizes\nmax-chunk = 'big'":      "line 2: max-chunk = big: not a size",
		"name = 'a'\nmax-chunk = 1MiB":    "line 2: toml:",
		"[serve]\nname = 'a'":             `line 1: "serve" is a table`,
		"name = ['a', 'b']":               "line 1: name takes one value",
		"key-file = 'a'\nkey_file = 'b'":  "line 2: key-file is set twice",
		"\nmax-chunk = '1G'":              "line 2: max-chunk = 1G: not from 4KiB to 8MiB",
		"links = 500":                     "line 1: links = 500: neither auto nor a number from 1 to 64",
		"compress = 'zstd'":               "line 1: compress = zstd: not auto, on or off",
		"store-limit = '120%'":            "line 1: store-limit = 120%: neither a size above 0",
		"store-limit = '-5%'":             "line 1: store-limit = -5%: neither a size above 0",
		"store-limit = 25":                "line 1: store-limit = 25: only 25 B: give a unit",
		"link-port = 74600":               "line 1: link-port = 74600: not a port from 1 to 65535",
		"store-keep = 0":                  "line 1: store-keep = 0: not a number from 1 to 64",
		"site = 'us east'":                "line 1: site = us east: site name \"us east\" must be up to 63 letters",
		"log-level = 'loud'":              "line 1: log-level = loud: not debug, info, warn or error",
		"socket-mode = 0o660":             "line 1: socket-mode = 432: not an octal mode",
	} {
		_, err := p2pd(t, "serve", "--config", fileWith(t, content))
		if Fails(t, err, nil, want); strings.Count(err.Error(), "\n") != 1 {
			t.Errorf("%q is not one line", err)
		}
	}
}

func TestSizesAsPeopleWriteThem(t *testing.T) {
	for _, text := range []string{"1MiB", "1M", "1Mi", "1 MB", "1024k", "1048576"} {
		if size, err := parseSize(text); size != 1<<20 {
			t.Errorf("%q is %d, %v", text, size, err)
		}
	}
}

func TestTimesAsPeopleWriteThem(t *testing.T) {
	for text, hours := range map[string]time.Duration{"3600": 1, "60m": 1, "7d": 168, "0.5d": 12, "1d12h": 36, "d": 0, "-1d": 0, "7days": 0, "1d12": 0, "999999d": 0} {
		if got, err := parseDuration(text); got != hours*time.Hour || (err != nil) != (hours == 0) {
			t.Errorf("%q is %v, %v", text, got, err)
		}
	}
}

func TestVersionIsACommandAndAFlag(t *testing.T) {
	prints(t, []string{version.String()}, "version")
	prints(t, []string{version.String()}, "--version")
}
