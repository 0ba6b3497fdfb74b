package profile

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"time"

	"p2pd/internal/proto"
	"p2pd/internal/trace"
)

// micros is a time as traces give it.
type micros time.Duration

func (m micros) MarshalJSON() ([]byte, error) {
	return strconv.AppendFloat(nil, float64(m)/float64(time.Microsecond), 'f', -1, 64), nil
}

type fields map[string]any

// event is an entry of Chrome's trace event format.
type event struct {
	Phase    string  `json:"ph"`
	Category string  `json:"cat,omitempty"`
	Name     string  `json:"name"`
	Process  int     `json:"pid"`
	Thread   int     `json:"tid"`
	At       micros  `json:"ts"`
	Duration *micros `json:"dur,omitempty"`
	ID       int     `json:"id,omitempty"`
	Binding  string  `json:"bp,omitempty"`
	Args     fields  `json:"args,omitempty"`
}

// thread is a row of a trace.
type thread struct{ process, id int }

func (t thread) slice(category, name string, from, until time.Duration, args fields) event {
	duration := micros(until - from)
	return event{Phase: "X", Category: category, Name: name, Process: t.process, Thread: t.id, At: micros(from), Duration: &duration, Args: args}
}

func (t thread) metadata(name string, args fields) event {
	return event{Phase: "M", Name: name, Process: t.process, Thread: t.id, Args: args}
}

// traceWriter writes a trace as it goes, an event a line. After an error it writes nothing, and close returns that.
type traceWriter struct {
	out    io.Writer
	events int
	err    error
}

// beginTrace indents the header, which gives it the space after each colon that HTA needs in order to find the rank.
func beginTrace(out io.Writer, header fields) *traceWriter {
	w := &traceWriter{out: out}
	encoded, err := json.MarshalIndent(header, "", " ")
	w.err = err
	if err == nil {
		_, w.err = fmt.Fprintf(out, "%s,\n \"traceEvents\": [", encoded[:len(encoded)-len("\n}")])
	}
	return w
}

func (w *traceWriter) write(e any) {
	if w.err != nil {
		return
	}
	separator := ",\n"
	w.events++
	if w.events == 1 {
		separator = "\n"
	}
	var encoded []byte
	encoded, w.err = json.Marshal(e)
	if w.err == nil {
		_, w.err = w.out.Write(append([]byte(separator), encoded...))
	}
}

func (w *traceWriter) close() error {
	if w.err == nil {
		_, w.err = io.WriteString(w.out, "\n]}\n")
	}
	return w.err
}

func (s *stream) args(r *trace.Record) fields {
	args := fields{"operation": r.Operation.String(), "group": s.Group, "number": r.Seq, "bytes": r.Bytes, "result": r.Code.String()}
	if r.Flags&trace.Unfinished != 0 {
		args["result"] = "unfinished"
	}
	switch {
	case !r.Operation.Collective():
		args["peer"], args["tag"] = r.Peer, r.Tag
	case r.Peer >= 0:
		args["last_to_call"] = r.Peer
	}
	return args
}

func succeeded(r *trace.Record) bool { return r.Code == proto.OK && r.Flags&trace.Unfinished == 0 }
