package embedtest

// A slowMutex is a mutex that may be held while time passes. A goroutine that waits for a
// sync.Mutex stops the clock of a synctest bubble, so its holder would never wake.
type slowMutex chan struct{}

func newSlowMutex() slowMutex { return make(slowMutex, 1) }

func (m slowMutex) Lock()   { m <- struct{}{} }
func (m slowMutex) Unlock() { <-m }
