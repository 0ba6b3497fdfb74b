package session

import (
	"errors"
	"strings"
	"time"

	"p2pd/internal/observe/recording"
	"p2pd/internal/proto"
	"p2pd/internal/spanbuf"
	"p2pd/internal/trace"
)

// attachSpans takes up the buffer in which the client leaves its spans.
func (s *session) attachSpans(f proto.Spans) error {
	if s.spans != nil {
		return errors.New("it has passed a second span buffer")
	}
	mapping, err := s.adoptFile("a span buffer", spanbuf.Size)
	if err != nil {
		return err
	}

	program := strings.ToValidUTF8(f.Program[:min(len(f.Program), spanbuf.MaxName)], "?")
	process := trace.Process{Program: strings.Clone(program), PID: proto.PeerProcess(s.socket)}
	if process.PID == 0 {
		process.PID, process.Client = f.PID, s.number
	}
	clock := spanbuf.Clock{Monotonic: time.Duration(f.Monotonic), Wall: f.Wall}
	s.spans = &recording.SpanSource{Process: process, Mapping: mapping, Clock: clock, Broken: s.interrupt}
	s.server.config.Observer.Recorder.Spans.Attach(s.spans)
	return nil
}

func (s *session) detachSpans() {
	if s.spans != nil {
		s.server.config.Observer.Recorder.Spans.Detach(s.spans)
	}
}
