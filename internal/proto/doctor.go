package proto

import "p2pd/internal/wire"

// Doctor asks the daemon to check its host and its peers. It names no address: a client cannot aim the probes.
type Doctor struct{ Op uint64 }

func (f Doctor) Append(to []byte) []byte { return finish(to, begin(to, KindDoctor).U64(f.Op)) }

func (f *Doctor) Parse(r *wire.Reader) { *f = Doctor{r.U64()} }

// DoctorResult is the JSON result of Doctor.
type DoctorResult struct {
	Node     string    `json:"node"`
	Version  string    `json:"version"`
	Findings []Finding `json:"findings"`
}

// Finding is the result of one check. Those of one subject are adjacent.
type Finding struct {
	Subject string `json:"subject"`
	Check   string `json:"check"`
	Level   string `json:"level"`
	Text    string `json:"text"`
	Remedy  string `json:"remedy,omitempty"`
}

// The levels of a Finding.
const (
	LevelOK   = "ok"
	LevelWarn = "warn"
	LevelFail = "fail"
)
