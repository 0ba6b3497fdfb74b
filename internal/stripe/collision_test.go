package stripe

import (
	"testing"
	"time"
)

func TestOnlyALaneThatLagsAmongEqualsIsTakenForACollision(t *testing.T) {
	for name, c := range map[string]struct {
		rates    []float64
		collided bool
	}{
		"two at half speed": {[]float64{60, 60, 30, 60, 60, 30, 60, 60}, true},
		"all equal":         {[]float64{60, 58, 61, 60, 55, 60, 62, 60}, false},
		"all unequal":       {[]float64{20, 30, 45, 60, 90, 130, 200, 300}, false},
	} {
		r, path := newRig(), &Path{}
		for _, rate := range c.rates {
			w := &wire{rate: rate * 1e6}
			w.lane = r.AddLane(r.now, w, 100*time.Microsecond, path)
			r.wires = append(r.wires, w)
		}

		var collisions Collisions
		var found []*Lane
		r.put(0, 400)
		r.drain(t, func(time.Duration) {
			l := collisions.Find(r.now, &r.Scheduler)
			if l != nil {
				found = append(found, l)
			}
		})
		if (len(found) > 0) != c.collided || len(found) > 2 || c.collided && found[0].Rate() > 40e6 {
			t.Errorf("with %s it found %d lanes", name, len(found))
		}
	}
}
