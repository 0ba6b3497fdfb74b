package observe

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"

	"p2pd/internal/observe/connection"
	"p2pd/internal/proto"
	"p2pd/internal/stream"
)

func TestTheMostConnectionsThatANodeMayHaveFitInAStatusAndInAReport(t *testing.T) {
	process := stream.Process{Node: strings.Repeat("n", 128), Label: strings.Repeat("<", proto.MaxLabel)}
	end := connection.End{Info: stream.Info{Name: 1 << 31, Self: process, Peer: process, Bytes: 1 << 59, Trouble: strings.Repeat("t", 1<<10)}}
	ends := slices.Repeat([]connection.End{end}, stream.MaxEnds)

	o := &Observer{name: process.Node}
	var status proto.StatusResult
	o.addConnections(&status, ends, o.surveyConnections(ends, nil))
	if len(status.Connections)+status.UnlistedConnections != len(ends) {
		t.Errorf("it lists %d and counts %d more", len(status.Connections), status.UnlistedConnections)
	}
	for _, answer := range []any{status, reportProcesses(ends, nil)} {
		encoded, err := json.Marshal(answer)
		if err != nil || len(encoded) > proto.MaxMeta {
			t.Errorf("a %T has %d bytes: %v", answer, len(encoded), err)
		}
	}
}
