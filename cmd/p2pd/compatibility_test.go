package main

// Users keep key files, configuration files and traces across upgrades. These tests open those of an earlier commit.

import (
	"encoding/hex"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/spf13/pflag"

	"p2pd/internal/keyfile"
	. "p2pd/internal/testbed"
)

const earlier = "../../testdata/c05bae1/"

func earlierSettings(t *testing.T, name string) *serveSettings {
	var s serveSettings
	flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	s.declareAll(flags)
	Must(t, applyFile(flags, earlier+name))
	s.config = s.resolve(flags)
	return &s
}

func TestAnEarlierKeyFileOpens(t *testing.T) {
	keys, err := keyfile.Load(earlierSettings(t, "every-setting.toml").keyFile)
	Must(t, err)
	if len(keys) != 1 || hex.EncodeToString(keys[0]) != "c23d76fd75ae47aaca8ed4b511ce714673d0125cea112a3dfbb15e529eafefc8" {
		t.Errorf("%x", keys)
	}
}

func TestEarlierConfigurationFilesKeepTheirMeaning(t *testing.T) {
	all := earlierSettings(t, "every-setting.toml").config
	kubernetes := earlierSettings(t, "kubernetes.toml").config
	for setting, isRight := range map[string]bool{
		"join":         len(all.Seeds) == 2,
		"socket-mode":  all.SocketMode == 0o660,
		"transport":    len(all.Transports) == 2,
		"links":        all.Links == 16,
		"min-chunk":    all.Chunks.Min == 256<<10,
		"max-chunk":    all.Chunks.Max == 2<<20,
		"encrypt":      all.Plaintext,
		"store-age":    all.StoreAge == 7*24*time.Hour,
		"grace":        all.Grace == 45*time.Second,
		"restart-wait": all.RestartWait == 90*time.Minute,
		"store-limit":  kubernetes.StoreLimit == 6<<30,
		"interface":    len(kubernetes.Interfaces) == 11,
	} {
		if !isRight {
			t.Errorf("%s has changed its meaning", setting)
		}
	}
}

type storedTrace struct {
	TraceEvents []struct{ Name string }
	P2pd        struct{ Nodes []struct{ Node string } }
}

func readTrace(t *testing.T, path string) (trace storedTrace) {
	content, err := os.ReadFile(path)
	Must(t, err)
	Must(t, json.Unmarshal(content, &trace))
	return trace
}

func TestAnEarlierTraceMergesWithOneOfTorch(t *testing.T) {
	ours := earlier + "p2pd.trace.json"
	torch := fileWith(t, `{"traceEvents": [{"ph": "X", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 1798700000000000, "dur": 5}]}`)
	output := filepath.Join(t.TempDir(), "merged.json")
	prints(t, []string{"wrote"}, "profile", "merge", ours, torch, "--output", output)

	before, merged := readTrace(t, ours), readTrace(t, output)
	if len(merged.TraceEvents) != len(before.TraceEvents)+1 || len(merged.P2pd.Nodes) != 2 {
		t.Errorf("%d events have become %+v", len(before.TraceEvents), merged)
	}
}
