"""The simulated node that the kept state folders belong to."""

HOSTNAME, TOKEN = "node1.example", "not-a-secret-only-for-tests"
BOOT_ID = "00000000-0000-0000-0000-00000000b007"
FAULTY, DIVIDED, RESET, PULLED = range(4)  # Slots.
XID = 48


def uuid(slot):
    return f"GPU-{slot:08x}-0000-0000-0000-000000000000"


def build(engine):
    """Four H100s, which are the same ones each time."""
    machine = engine.machine
    for slot in range(4, 8):
        machine.remove(slot, 5)
    world = machine.world
    for card in world.cards:
        card.uuid = uuid(card.slot)
    world.save(machine.root)
    (machine.root / "proc/sys/kernel/random/boot_id").write_text(BOOT_ID)
    machine.set_layout(DIVIDED, [("3g.40gb", 2)])
    return machine


def spoil(machine):
    machine.set_value(FAULTY, "temperature", 86)
    machine.set_value(FAULTY, "dbe", 2)
    machine.raise_xid(FAULTY, XID)


def bindings(machine):
    """As the engine stores them. No copy of a machine has the same inodes."""
    links = (machine.root / "sys/bus/pci/drivers/nvidia").iterdir()
    return {link.name: f"{link.name[4:].upper()}/{link.lstat().st_ino}" for link in sorted(links)}


def database(engine):
    return engine.machine.root.with_name("state.db")
