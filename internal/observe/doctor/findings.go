package doctor

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/dustin/go-humanize/english"

	"p2pd/internal/abridge"
	"p2pd/internal/proto"
)

const (
	// HostSubject is the subject of the findings that concern no one peer.
	HostSubject = "this host"

	// These keep a report on hundreds of nodes readable, and far below the size of a frame.
	maxHealthyShown  = 4
	maxTroubledShown = 24
	maxPerSubject    = 16
	maxNamesShown    = 6
)

type findings []proto.Finding

func (f *findings) add(level, check, text, remedy string) {
	*f = append(*f, proto.Finding{Level: level, Check: check, Text: proto.Clip(text), Remedy: proto.Clip(remedy)})
}

func (f *findings) ok(check, text string)           { f.add(proto.LevelOK, check, text, "") }
func (f *findings) tip(check, text, remedy string)  { f.add(proto.LevelOK, check, text, remedy) }
func (f *findings) warn(check, text, remedy string) { f.add(proto.LevelWarn, check, text, remedy) }
func (f *findings) fail(check, text, remedy string) { f.add(proto.LevelFail, check, text, remedy) }

func severity(f proto.Finding) int {
	return slices.Index([]string{proto.LevelOK, proto.LevelWarn, proto.LevelFail}, f.Level)
}

func (f findings) worst() (worst int) {
	for _, one := range f {
		worst = max(worst, severity(one))
	}
	return worst
}

// about names the subject, and keeps the worst if there are too many.
func (f findings) about(subject string) findings {
	if len(f) > maxPerSubject {
		slices.SortStableFunc(f, func(a, b proto.Finding) int { return severity(b) - severity(a) })
		f = f[:maxPerSubject]
	}
	for i := range f {
		f[i].Subject = subject
	}
	return f
}

// summarize lists the visits, worst first, and folds into one line each kind of which there are too many.
func summarize(visits []visit) (all findings) {
	slices.SortFunc(visits, func(a, b visit) int {
		return cmp.Or(b.findings.worst()-a.findings.worst(), cmp.Compare(a.subject, b.subject))
	})
	var troubled, healthy, unfinished []visit
	for _, v := range visits {
		switch {
		case !v.finished:
			unfinished = append(unfinished, v)
		case v.findings.worst() > 0:
			troubled = append(troubled, v)
		default:
			healthy = append(healthy, v)
		}
	}
	var rest findings
	if len(troubled) > maxTroubledShown {
		hidden := troubled[maxTroubledShown:]
		level := slices.MaxFunc(hidden[0].findings, func(a, b proto.Finding) int { return severity(a) - severity(b) }).Level
		rest.add(level, "peers", fmt.Sprintf("%d more have findings: %s", len(hidden), subjects(hidden)),
			"Mend those above, which often share their cause, and run this again.")
		troubled = troubled[:maxTroubledShown]
	}
	if len(unfinished) > 0 {
		rest.warn("peers", fmt.Sprintf("%d could not be checked within %v: %s", len(unfinished), TimeLimit, subjects(unfinished)),
			"Run this again, which takes them in another order, or try one with `p2pd doctor --join HOST`.")
	}
	if len(healthy) > maxHealthyShown {
		rest.ok("peers", fmt.Sprintf("%d passed every check", len(healthy)))
		healthy = nil
	}
	for _, v := range slices.Concat(troubled, healthy) {
		all = append(all, v.findings.about(v.subject)...)
	}
	return append(all, rest.about("other peers")...)
}

func subjects(visits []visit) string {
	var names []string
	for _, v := range visits {
		names = append(names, v.subject)
	}
	return abridge.List(names, maxNamesShown)
}

func count(n int, noun string) string { return english.Plural(n, noun, "") }

func milliseconds(d time.Duration) string { return fmt.Sprintf("%.2f ms", 1e3*d.Seconds()) }
