package proto

import "p2pd/internal/wire"

// Spans shares the memfd that comes with it as the client's span buffer. It has no answer but in that memory.
type Spans struct {
	// Monotonic and Wall are one moment, in nanoseconds, on the clock of the client's spans and since 1970.
	Monotonic, Wall int64
	// PID is the process's id as it knows it, and Program its name for people.
	PID     int
	Program string
}

func (f Spans) Append(to []byte) []byte {
	return finish(to, begin(to, KindSpans).I64(f.Monotonic).I64(f.Wall).Int(f.PID).Text(f.Program))
}

func (f *Spans) Parse(r *wire.Reader) { *f = Spans{r.I64(), r.I64(), r.Int(), r.Text()} }

// SpanSummary describes the spans of one name that one process has added. Times are in seconds.
type SpanSummary struct {
	Name    string  `json:"name"`
	Node    string  `json:"node"`
	Program string  `json:"program"`
	PID     int     `json:"pid"`
	Count   int     `json:"count"`
	Total   float64 `json:"total"`
	Min     float64 `json:"min"`
	Mean    float64 `json:"mean"`
	P50     float64 `json:"p50"`
	P90     float64 `json:"p90"`
	P99     float64 `json:"p99"`
	Max     float64 `json:"max"`
}
