"""Partners, fluxes and rates, against analytic fields, Ohm's law and a real run's Ez."""

import numpy as np
import pytest

from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.simulate import Solver, sheets
from tests.fields import box, mesh, random_flux, save_run, tracked

SHEET = Grid((200, 81), (0.0, -2.0), (2 * np.pi / 200, 0.05), (True, False))
ETA = 0.008  # this and the solver's other settings are those of the default data


def pairs(rows):
    """Each X-point that has a rate, with its partner's row."""
    by_track = {(row["frame"], row["track"]): row for row in rows}
    return [
        (row, by_track[row["frame"], row["partner"]]) for row in rows if row["rate"] is not None
    ]


def errors_against_ohms_law(folder, start, seed):
    mean = (0.4, 0.15) if start == "a mean field" else (0.0, 0.0)
    solver, rng, grid = Solver(128, ETA, mean), np.random.default_rng(seed), box(256, 256)
    state = sheets(solver, rng) if start == "sheets" else solver.turbulence(rng, 6.2)
    steps = rng.uniform(0.01, 0.04, 16) * (3 if start == "sheets" else 1)
    for number, (step, time) in enumerate(zip(steps, np.cumsum(steps), strict=True)):
        state = solver.advance(state, step)
        bx, by = solver.vectors(state, 256)[0] + np.reshape(mean, (2, 1, 1))
        np.savez(folder / f"{number}.npz", bx=bx, by=by, x=grid.axis(0), y=grid.axis(1), t=time)
    # Jz is positive at a maximum of ψ, so its sign is that of ψO − ψX, also across a seam.
    return [
        abs(x["rate"] / (np.sign(o["jz"]) * ETA * (x["jz"] - o["jz"])) - 1)
        for x, o in pairs(tracked(folder))
    ]


@pytest.mark.parametrize("start", ["turbulence", "sheets", "a mean field"])
def test_in_resistive_mhd_the_rate_follows_from_ohms_law(tmp_path, start):
    runs = [errors_against_ohms_law(tmp_path, start, seed) for seed in range(5)]
    errors, each = np.concatenate(runs), np.round([np.median(run) for run in runs], 3)
    print(f"{len(errors)} rates: {np.quantile(errors, [0.5, 0.9]).round(3)} at 50% and 90%; {each}")
    assert len(errors) > 300
    assert np.median(errors) < (0.065 if start == "sheets" else 0.05)  # whose rates are small


def test_uneven_steps_and_any_gauge_leave_the_rate_of_a_growing_island_exact(tmp_path):
    (x, y), times = mesh(SHEET), [0, 0.1, 0.5, 0.6, 1.3, 1.5, 2]

    def psi(t):
        return np.log(np.cosh(y)) + (0.02 + 0.03 * t**2) * np.cos(x - 2 - t / 2) + 3 * np.sin(9 * t)

    found = pairs(tracked(save_run(tmp_path, SHEET, times, psi)))
    assert [(x["track"], o["track"]) for x, o in found] == [(1, 2)] * len(times)
    for x, o in found:
        assert x["flux"] == pytest.approx(0.04 + 0.06 * x["time"] ** 2, rel=1e-4)
        assert x["flux"] == pytest.approx(x["psi"] - o["psi"], abs=2e-5)
    np.testing.assert_allclose(
        [x["rate"] for x, _ in found[1:-1]], 0.12 * np.array(times[1:-1]), 2e-3
    )


def test_a_change_of_partner_is_no_spike(tmp_path):
    (x, y), times = mesh(SHEET), np.linspace(-1, 1, 10)

    def along(x, t):
        """Two islands, of which first one is the deeper and then the other."""
        return 0.1 * np.cos(2 * x) + 0.03 * np.cos(x) + 0.02 * t * np.sin(x)

    rows = tracked(save_run(tmp_path, SHEET, times, lambda t: np.log(np.cosh(y)) + along(x, t)))
    for track in (1, 2):  # the higher X-point cancels against a wall, the lower with an island
        assert len({row["partner"] for row in rows if row["track"] == track}) == 2
    for site, o in pairs(rows):
        assert site["rate"] == pytest.approx(0.02 * (np.sin(site["x"]) - np.sin(o["x"])), abs=3e-4)
        depths = [row["psi"] for row in rows if (row["kind"], row["frame"]) == ("O", site["frame"])]
        assert o["psi"] == (min if site["track"] == 1 else max)(depths)


@pytest.mark.parametrize("slope", [0, 0.8])
@pytest.mark.parametrize("seed", range(3))
def test_a_point_that_can_cancel_has_its_depth_as_its_flux_also_across_a_seam(
    tmp_path, seed, slope
):
    grid = box(160, 120)
    wave = random_flux(grid.shape, seed)
    psi = wave / wave.std() + slope * (mesh(grid)[0] - mesh(grid)[1] / 2)
    rows = tracked(save_run(tmp_path, grid, [0], lambda _: psi), "--min-depth", 0.002)
    depths = {row["track"]: row["depth"] for row in rows}
    sites = [row for row in rows if row["kind"] == "X" and row["depth"] < 1]
    assert len(sites) > 4
    for row in sites:
        assert row["depth"] == depths[row["partner"]]
        assert row["flux"] / np.ptp(psi) == pytest.approx(row["depth"], abs=0.002)


@pytest.mark.parametrize("seed", range(5))
def test_the_two_x_points_that_cannot_cancel_bound_the_highest_and_lowest_island(tmp_path, seed):
    psi = random_flux((160, 120), seed)
    rows = tracked(save_run(tmp_path, box(160, 120), [0], lambda _: psi))
    heights = {row["track"]: row["psi"] for row in rows}
    partners = sorted(heights[row["partner"]] for row in rows[:2])
    np.testing.assert_allclose(partners, [psi.min(), psi.max()], rtol=0.01)


def test_in_r_z_the_flux_is_poloidal_per_radian_and_the_rate_is_r_times_e_phi(tmp_path):
    """R·Aφ = (R − 2)² + Z² + g·Z³, with an O-point at (2, 0) and an X-point at (2, −2/3g)."""
    r, z = np.linspace(1, 3, 81), np.linspace(-1.2, 0.8, 101)
    radius, height = np.meshgrid(r, z, indexing="ij")
    for number, time in enumerate([0, 0.1, 0.2]):
        g = 1 - 0.1 * time
        br, bz = -(2 * height + 3 * g * height**2) / radius, 2 * (radius - 2) / radius
        arrays = {"BR": br, "BZ": bz, "Ephi": 0.1 * height**3 / radius, "R": r, "Z": z}
        np.savez(tmp_path / f"f{number}.npz", **arrays, time=time)
    found = pairs(tracked(tmp_path, "--sample", "Ephi"))
    assert len(found) == 3
    for site, o in found:
        assert site["flux"] == pytest.approx(4 / 27 / (1 - 0.1 * site["time"]) ** 2, rel=0.005)
        voltage = o["x"] * o["Ephi"] - site["x"] * site["Ephi"]  # per radian
        assert site["rate"] == pytest.approx(voltage, rel=0.03)


def test_between_two_sheets_each_x_point_has_the_flux_of_its_own_island(tmp_path):
    x, y = mesh(box(96, 90))

    def psi(t):
        upper, lower = np.cos(y / 2) ** 8, np.sin(y / 2) ** 8
        return np.cos(y) + (0.05 + 0.02 * t) * np.cos(x - 1) * upper + 0.05 * np.cos(x) * lower

    run = save_run(tmp_path, box(96, 90), range(3), psi)
    found = pairs(tracked(run))
    assert len(found) == 6
    for site, o in found:
        growth = 0.04 * (site["psi"] > 0)
        assert np.cos(site["y"] - o["y"]) > 0.99
        expected = 0.1 + growth * site["time"], growth
        np.testing.assert_allclose((site["flux"], site["rate"]), expected, atol=1e-4)


def save_sheets(folder, sheets=2, islands=1, noise=0.0, mean=0.0, across="x"):
    """Harris sheets 10 apart. Sheet n has islands of flux 0.2 + 0.04n + 0.03t."""
    x, y = mesh(grid := Grid((80 * sheets, 96), spacing=(1 / 8, 1 / 6)))
    rng, k = np.random.default_rng(0), 2 * np.pi / 16 * islands
    for time in range(6):
        field = rng.normal(0, noise, (2, *grid.shape))
        field[1] += mean - 1
        for n in range(sheets):
            offset, phase = x - 5 - 10 * n, k * y + n + 1
            wave = (0.1 + 0.02 * n + 0.015 * time) * np.exp(-(offset**2) / 2)
            field[0] -= k * wave * np.sin(phase)
            field[1] += (-1) ** n * np.tanh(offset / 0.6) + offset * wave * np.cos(phase)
        arrays = {"bx": field[0], "by": field[1], "x": grid.axis(0), "y": grid.axis(1)}
        if across == "y":
            arrays = {"bx": field[1].T, "by": field[0].T, "x": grid.axis(1), "y": grid.axis(0)}
        np.savez(folder / f"f{time}.npz", **arrays, time=time)
    return folder


@pytest.mark.parametrize("across", "xy")
@pytest.mark.parametrize(
    "case",
    [
        {"noise": 0.02},
        {"mean": 0.05},
        {"mean": 0.05, "islands": 2},
        {"sheets": 4, "noise": 0.005},
    ],
    ids=str,
)
def test_no_x_point_takes_the_island_of_another_sheet(tmp_path, case, across):
    found = pairs(tracked(save_sheets(tmp_path, **case, across=across)))
    assert len(found) == 6 * case.get("sheets", 2) * case.get("islands", 1)
    for site, _ in found:
        flux = 0.2 + 0.04 * (site[across] // 10) + 0.03 * site["time"]
        assert (site["flux"], site["rate"]) == pytest.approx((flux, 0.03), abs=0.012)


def test_the_mean_of_the_noise_does_not_make_a_main_site_shallow(tmp_path):
    rows = tracked(save_sheets(tmp_path, noise=0.02))
    assert [row["depth"] for row in rows] == [1] * 24


def test_a_shallow_island_that_is_left_out_hands_its_x_point_on(tmp_path):
    x, y = mesh(SHEET)
    dents = sum(0.03 * np.exp(-(((x - at) / 0.15) ** 2)) for at in (1, 2 * np.pi - 1))
    run = save_run(tmp_path, SHEET, [0], lambda _: np.log(np.cosh(y)) + 0.1 * np.cos(x) - dents)
    assert tracked(run)[0]["flux"] < 0.1
    site, island = tracked(run, "--min-depth", 0.02)
    assert (site["partner"], site["flux"]) == (island["track"], pytest.approx(0.2, rel=1e-3))


@pytest.mark.parametrize("flags", ["", "--min-depth 0.01", "--denoise 0"])
def test_the_rate_of_a_real_sheet_is_that_which_its_ez_gives(outside, flags):
    rows = tracked(outside / "pic/warpx/npz", "--sample", "ez", *flags.split())
    deepest = max(
        (row for row in rows if row["frame"] == 450 and row["kind"] == "X"),
        key=lambda row: row["depth"],
    )
    late = [row for row in rows if row["track"] == deepest["track"] and row["frame"] >= 300]
    rate, ez = (np.mean([row[name] for row in late]) / 39.7e6 for name in ("rate", "ez"))
    print(f"rate {rate:.4f}, Ez {ez:.4f}")
    assert len(late) == 11
    assert rate == pytest.approx(0.105, rel=0.1)
    assert -ez == pytest.approx(0.105, rel=0.15)
